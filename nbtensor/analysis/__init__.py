"""What can be worked out from a recording alone. Nothing here runs a recorded function."""

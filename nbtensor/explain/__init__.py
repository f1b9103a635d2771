"""The mechanism that turns a rule and a recorded op into an explanation. It knows no calculus."""

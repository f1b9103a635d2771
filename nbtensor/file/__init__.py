"""The `.nbtape` file: a zip of a JSON manifest and safetensors. docs/file-format.md describes it."""

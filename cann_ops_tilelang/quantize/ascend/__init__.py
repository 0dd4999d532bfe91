"""The quantiser on an Ascend 950."""

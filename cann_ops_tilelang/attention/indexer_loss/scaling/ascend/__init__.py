"""The losses' backward pass on an Ascend 950."""

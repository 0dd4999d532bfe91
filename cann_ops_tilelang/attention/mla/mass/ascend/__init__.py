"""`attention_mass` on an Ascend 950. Start at `mass`."""

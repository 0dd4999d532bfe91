"""mHC post on the Ascend 950."""

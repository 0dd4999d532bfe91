"""The norm and the rotations of DeepSeek-V4's heads. The op is private."""

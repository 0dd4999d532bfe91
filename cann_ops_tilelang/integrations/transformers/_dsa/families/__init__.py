"""A file for each model type, whose `SUBCLASSES` say how it differs from DeepSeek-V3.2."""

SERVED = (
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "glm5_next",
    "hy_v4",
    "hy_v4_vl",
    "mistral_large4",
    "dots3_note",
    "axk2",
)
# These have an indexer too, but keys for each group of heads.
GROUPED_QUERY = "qwen4", "qwen4_moe", "qwen4_exp", "kolibri1_1", "minimax_m3_vl"

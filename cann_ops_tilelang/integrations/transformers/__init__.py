"""One call that makes a model of Hugging Face's transformers sparse."""

from transformers.utils.versions import require_version

require_version("transformers>=5.27", "Install the `transformers` extra of cann-ops-tilelang.")

from cann_ops_tilelang.integrations.transformers._dsa import enable_dsa  # noqa: E402
from cann_ops_tilelang.integrations.transformers._xattention import enable_xattention  # noqa: E402

__all__ = ["enable_dsa", "enable_xattention"]

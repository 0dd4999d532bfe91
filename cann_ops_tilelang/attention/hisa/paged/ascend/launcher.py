"""The paged ops on an NPU."""

from .writers import pool_index_pages as pool_index_pages
from .writers import store_index_keys as store_index_keys

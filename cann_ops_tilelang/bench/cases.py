"""Reads a manifest of benchmark cases."""

import dataclasses
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang.bench.workload import Workload
from cann_ops_tilelang.bench.workloads.compress_kv import Compress
from cann_ops_tilelang.bench.workloads.dense_indexer_loss import DenseLoss
from cann_ops_tilelang.bench.workloads.dsa import DsaLayer
from cann_ops_tilelang.bench.workloads.hisa import Hisa
from cann_ops_tilelang.bench.workloads.hisa_paged import Paged
from cann_ops_tilelang.bench.workloads.hisa_store import Store
from cann_ops_tilelang.bench.workloads.indexer_loss import SparseLoss
from cann_ops_tilelang.bench.workloads.mhc import Post
from cann_ops_tilelang.bench.workloads.mhc_pre import PostPre, Pre
from cann_ops_tilelang.bench.workloads.mla import Attention
from cann_ops_tilelang.bench.workloads.mla_store import StoreRows
from cann_ops_tilelang.bench.workloads.mla_v4 import TwoLists
from cann_ops_tilelang.bench.workloads.nsa import Layer, Selected
from cann_ops_tilelang.bench.workloads.nsa_decoding import Decoding
from cann_ops_tilelang.bench.workloads.quantize import Quantize
from cann_ops_tilelang.bench.workloads.xattention import BlockSparse, Estimate

BUILT_IN = Path(__file__).with_name("cases.json")
TIERS = ("smoke", "production", "stress")
WORKLOADS: dict[str, Any] = {
    "hisa_indexer": Hisa,
    "hisa_indexer_paged": Paged,
    "store_index_keys": Store,
    "quantize_fp8": Quantize,
    "sparse_mla": Attention,
    "v4_attention": TwoLists,
    "store_mla_kv": StoreRows,
    "compress_kv": Compress,
    "dsa_layer": DsaLayer,
    "indexer_loss": SparseLoss,
    "dense_indexer_loss": DenseLoss,
    "selected_attention": Selected,
    "NativeSparseAttention": Layer,
    "nsa_decoding": Decoding,
    "xattn_estimate": Estimate,
    "block_sparse_attention": BlockSparse,
    "mhc_post": Post,
    "mhc_pre": Pre,
    "mhc_post_pre": PostPre,
}

_FORMAT_VERSION = 1
# Names are printed, so they may hold no control character, nor half of a surrogate pair.
_ONE_LINE = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    tier: str
    workload: Workload

    @property
    def shape(self) -> dict[str, Any]:
        return dict(vars(self.workload))


def load(path: Path = BUILT_IN) -> list[Case]:
    try:
        manifest = json.loads(path.read_bytes())
        _require_fields(manifest, "the manifest", required=("format_version", "cases"))
        _require_choice("format_version", manifest["format_version"], [_FORMAT_VERSION])
        if not isinstance(manifest["cases"], list):
            raise TypeError(f"cases must be a list, got {manifest['cases']!r}")
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error

    cases: dict[tuple[str, str], Case] = {}
    for number, entry in enumerate(manifest["cases"], start=1):
        try:
            case = _case(entry)
            if cases.setdefault((case.op, case.name), case) is not case:
                raise ValueError(f"name is taken by an earlier case of {case.op}")
        except (TypeError, ValueError) as error:
            name = f" ({entry['name']!r})" if isinstance(entry, dict) and "name" in entry else ""
            raise UserError(f"{path}: case {number}{name}: {error}") from error
    return list(cases.values())


def _case(entry: Any) -> Case:
    _require_fields(entry, "a case", required=("name", "op", "tier", "shape"))
    name = entry["name"]
    if not (isinstance(name, str) and _ONE_LINE.fullmatch(name)):
        raise ValueError(f"name must be one line of text, got {name!r}")
    _require_choice("op", entry["op"], list(WORKLOADS))
    _require_choice("tier", entry["tier"], TIERS)
    workload = WORKLOADS[entry["op"]]
    fields = dataclasses.fields(workload)
    _require_fields(
        entry["shape"],
        "shape",
        required=[field.name for field in fields if field.default is dataclasses.MISSING],
        optional=[field.name for field in fields if field.default is not dataclasses.MISSING],
    )
    return Case(name, entry["op"], entry["tier"], workload(**entry["shape"]))


def _require_fields(
    value: object, what: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    allowed = [*required, *optional]
    if not isinstance(value, dict):
        raise TypeError(f"{what} must be an object with {', '.join(required)}, got {value!r:.60}")
    if unknown := [field for field in value if field not in allowed]:
        raise ValueError(f"{what} has no field {unknown[0]!r}; it takes {', '.join(allowed)}")
    if missing := [field for field in required if field not in value]:
        raise ValueError(f"{what} lacks the field {missing[0]}")


def _require_choice(field: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{field} must be {' or '.join(map(repr, allowed))}, got {value!r}")

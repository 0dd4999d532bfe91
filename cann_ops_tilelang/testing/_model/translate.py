"""Turn TileLang's AscendC into C++ for the model, changing as little as it can."""

import re
from dataclasses import dataclass
from pathlib import Path

from tilelang import env

_ENTRY = re.compile(r"__global__ (__mix__\(1, ?2\)|__\w+__) void (\w+)\((.*)\) \{")
_CORES = {"__cube__": range(1), "__vector__": range(1, 2)}  # otherwise all three
_SIMD_FUNCTION = re.compile(r"__simd_vf__ inline void (\w+)\(")
_POINTER_NAME = re.compile(r"__(?:gm|ubuf)__ \w+ ?\* ?(\w+)(?=[,)]| =)")
_POINTER_TYPE = r"\(__(?:gm|ubuf)__ \w+ ?\*\)"
_COMMON = "#include <tl_templates/ascend/common.h>\n"
_REDUCTIONS = Path(env.TILELANG_TEMPLATE_PATH, "tl_templates/ascend/reduce.h")
_SSBUF_START = re.compile(r"(\(volatile __ssbuf__ \w+ ?\*\))(\d+)")
_REGISTER = r"(?P<name>\w+)(?:\[(?P<index>[^=;,\n]*)\])?"
_LOAD = re.compile(rf"(?m)^ *(?:auto )?{_REGISTER} = simd_inst::vlds_\w+<\w+>\((?P<at>.*), 0\);$")
_STORE = re.compile(rf"(?m)^ *simd_inst::vsts_\w+\({_REGISTER}, (?P<at>.*), 0, \w+\);$")


@dataclass(frozen=True)
class Translation:
    source: str  # defines `void ascend_model_kernel(const int64_t* arguments)`
    parameters: tuple[str, ...]  # in the kernel's order, which isn't the program's
    cores: range  # 0 is the cube core, 1 and 2 are the vector cores


def translate(ascendc: str) -> Translation:
    entry = _ENTRY.search(ascendc)
    if entry is None:
        raise ValueError("the source must hold one AscendC kernel, as TileLang writes it")
    kind, name, signature = entry.groups()
    parameters = [parameter.rsplit(" ", 1) for parameter in signature.split(", ")]
    arguments = ", ".join(
        f"*reinterpret_cast<{ctype} const*>(arguments + {i})"
        for i, (ctype, _) in enumerate(parameters)
    )
    source = _SSBUF_START.sub(r"\1(model::kSsbufBase + \2)", ascendc)
    if "tl::AscendAllReduce" in source:  # it indexes UB, so it needs translating too
        source = source.replace(_COMMON, _COMMON + _REDUCTIONS.read_text())
    source = _check_scalar_accesses(source.replace("volatile __ssbuf__", "__ubuf__"))
    source = _name_registers(source)
    # A SIMD function is called like any other, but it runs on PIPE_V, later.
    for function in _SIMD_FUNCTION.findall(source):
        source = source.replace(f"  {function}(", f"  model::simd_call<{function}>(")
    source += 'extern "C" void ascend_model_kernel(const int64_t* arguments) {\n'
    source += f"  {name}({arguments});\n}}\n"
    return Translation(source, tuple(name for _, name in parameters), _CORES.get(kind, range(3)))


def _name_registers(source: str) -> str:
    """Tell the model which variable a vector load or store goes through, as one register."""
    numbers: dict[str, int] = {}

    def named(access: re.Match[str]) -> str:
        # For T.fill and T.Parallel, TileLang makes up a variable for each value and places no
        # barrier. It leaves a load from the very address of a store to the chip's compiler.
        key = access["at"] if access["name"].startswith("vreg_") else access["name"]
        number = f"{numbers.setdefault(key, len(numbers) + 1) << 16} + ({access['index'] or 0})"
        return f"model::named_register = {number}; {access[0]} model::named_register = 0;"

    return _STORE.sub(named, _LOAD.sub(named, source))


def _check_scalar_accesses(source: str) -> str:
    """Send `pointer[index]` and `*(type*)(pointer)` through the model, unless under an `&`."""
    names = "|".join(set(_POINTER_NAME.findall(source)))
    access = re.compile(
        rf"(?<![\w.])(?:{names})\[|\({_POINTER_TYPE}\w+\)\[|\*{_POINTER_TYPE}\(",
    )
    # Last first, so that offsets stay right and an index is done before what it indexes.
    for match in reversed(list(access.finditer(source))):
        start, end = match.start(), _after_closing(source, match.end() - 1)
        if source.endswith(("&", "&("), 0, start) and not source.endswith("&&", 0, start):
            continue
        function = "store" if source.startswith(" = ", end) else "load"
        source = f"{source[:start]}model::{function}(&{source[start:end]}){source[end:]}"
    return source


def _after_closing(source: str, opening: int) -> int:
    depth = 0
    for index in range(opening, len(source)):
        depth += (source[index] in "([") - (source[index] in ")]")
        if depth == 0:
            return index + 1
    raise ValueError("the source has an unclosed bracket")

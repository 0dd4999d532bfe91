import cProfile
import csv
import io
import json
from pathlib import Path

import pytest

from cann_ops_tilelang.cli import main

RESIDENT, GROUPED = "b128_m8192_n8192_k7168", "b8_m131072_n8192_k8192"
CLEAN = "batch,m,n,k\n128,8192,8192,7168\n8,131072,8192,8192\n"


@pytest.fixture
def traffic(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder with `cases.csv`. Returns its output, or its line of error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, file=CLEAN, status=0):
        Path("cases.csv").write_bytes(file.encode() if isinstance(file, str) else file)
        assert main(["traffic", *arguments]) == status
        out, error = capsys.readouterr()
        if status == 0:
            assert all(note.startswith("cases.csv") for note in error.splitlines())
            return out
        assert (out, error.count("\n")) == ("", 1)
        return error

    return run


def test_the_manual_shows_what_the_command_prints(traffic):
    manual = (Path(__file__).parents[2] / "docs/guides/traffic.md").read_text("utf-8")
    session = manual.split("```console\n$ cann-ops-tilelang traffic ")[1].split("```")[0]
    arguments, shown = session.replace("\\\n", "").split("\n", 1)
    assert traffic(*arguments.split()) == shown
    for figure in ("5,637", "9,395", "30,065", "3.88", "1.94 times the inputs"):
        assert figure in shown


def test_a_split_is_pointed_out_only_when_it_is_better(traffic):
    no_better, no_room = "b1_m352_n352_k120000", "b1_m8192_n8192_k190000"
    names = RESIDENT, no_better, no_room, GROUPED
    _, advice = traffic(*names).split("\n\n")
    assert advice.startswith(f"{GROUPED}: split_resident is better.\n  Keep B in L2 in 2 parts")
    assert advice.count("\n") == 2
    records = json.loads(traffic(*names, "--format", "json"))
    assert [(record["split_parts"], record["split_is_better"]) for record in records] == [
        (None, False),
        (2, False),
        (None, False),
        (2, True),
    ]


def test_json_has_every_figure(traffic):
    a, b, output = 8 * 2**31, 8 * 2**27, 8 * 2**31
    gm, l2, split_gm, split_l2 = 2 * a + 34 * b, 45 * a + 711 * b, 2 * a + b, 45 * a + 744 * b
    assert json.loads(traffic(GROUPED, "--format", "json")) == [
        {
            "case": GROUPED,
            **{"batch": 8, "m": 131_072, "n": 8192, "k": 8192},
            **{"element_bytes": 2, "tile_m": 176, "tile_n": 176, "cube_cores": 32},
            **{"scene": "S_C", "group_m": 22, "group_n": 24, "reads_a": 2, "reads_b": 34},
            **{"input_bytes": a + b, "gm_bytes": gm, "l2_bytes": l2},
            "load_seconds": pytest.approx(l2 / 5.2e12 + (gm + output) / 1.6e12),
            "cube_seconds": pytest.approx(2**47 / 432e12),
            "bound": "loads",
            **{"split_is_better": True, "split_operand": "B", "split_parts": 2},
            **{"split_gm_bytes": split_gm, "split_l2_bytes": split_l2},
            "split_load_seconds": pytest.approx(split_l2 / 5.2e12 + (split_gm + output) / 1.6e12),
        }
    ]


def test_csv_holds_what_json_does_and_can_be_read_back(traffic):
    written = traffic(RESIDENT, GROUPED, "--format", "csv")
    assert list(csv.DictReader(io.StringIO(written))) == [
        {name: "" if value is None else str(value) for name, value in record.items()}
        for record in json.loads(traffic(RESIDENT, GROUPED, "--format", "json"))
    ]
    assert traffic("--cases", "cases.csv", "--format", "csv", file=written) == written


def test_flags_reach_the_plan(traffic):
    assert traffic(RESIDENT, "--cube-cores", "36").split()[-3:] == ["295", "253", "loads"]
    flags = "--element-bytes", "1", "--tile", "128", "256", "--format", "json"
    (record,) = json.loads(traffic("b1_m1024_n512_k100", *flags))
    assert (record["gm_bytes"], record["l2_bytes"]) == (153_600, 102_400 + 7 * 51_200)


@pytest.mark.parametrize(
    ("name", "flags", "written"),
    [("a.csv", [], "csv"), ("a.JSON", [], "json"), ("a.txt", ["--format", "table"], "table")],
)
def test_output_is_saved_and_the_table_printed(traffic, name, flags, written):
    assert traffic(GROUPED, "--output", name, *flags) == traffic(GROUPED)
    assert Path(name).read_text() == traffic(GROUPED, "--format", written)


def test_names_come_before_files_and_every_file_is_read(traffic):
    given = traffic("--cases", "cases.csv", "B1_M2_N3_K4", "--cases", "cases.csv")
    assert given == traffic("b1_m2_n3_k4", *[RESIDENT, GROUPED] * 2)


NOTED = "layer,batch,m,n,k,note\n{},128,8192,8192,7168,{}\ndown,8,131072,8192,8192,\n"
SAVED = {
    "clean": CLEAN,
    "Excel's CSV UTF-8": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r").rstrip(),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes": '"batch";"m";"n";"k"\n"128";"8192";"8192";"7168"\n"8";"131072";"8192";"8192"\n',
    "typed": " K , N, M, Batch\n7168, 8192, 8192, 128,\n \n8192, 8192, 131072, 8\n\n",
    "a title and empty cells": '"Big" ones, by m,,\n,,,,\n' + CLEAN.replace("\n", ",\n") + ",,,,\n",
    "two tables": CLEAN.replace("\n8,", "\n\nbatch,m,n,k\n8,"),
    "notes": NOTED.format("=1+1", '"one, ""two"";\nthree"') + "Source: a profile,,,,,\n",
    "notes in GBK": NOTED.format("投影", "预填充").encode("gbk"),
    "notes in Windows-1252": NOTED.format("café", "½ µs").encode("cp1252"),
    "a total": NOTED.format("sum", "total") + "Total,136,139264,16384,15360,\n",
    "a total in words": NOTED.format("up", "") + "Grand total (2):,136,139264,16384,15360,\n",
    "a total in Chinese": NOTED.format("up", "") + "合计,136,139264,16384,15360,\n",
    "zeros in front": "batch,m,n,k\n0128,008192,8192,7168\n008,131072,8192,8192\n",
    "thousands commas": 'batch,m,n,k\n128,"8,192","8,192.00",7168.0\n8,"131,072",8192,8192\n',
    "thousands points": "batch;m;n;k\n128,0;8.192;8.192,00;7168\n8;131.072;8192;8192\n",
    "thousands spaces": "batch;m;n;k\n128;8\u00a0192;8 192,0;7'168\n8;131\u202f072;8192;8192\n",
    "exponents": CLEAN.replace("128,", "1.280000000000000000e+02,").replace("7168", "7.168E+03"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_result(traffic, way):
    expected = traffic(RESIDENT, GROUPED, "--format", "csv")
    assert traffic("--cases", "cases.csv", "--format", "csv", file=SAVED[way]) == expected


def planned(traffic, file):
    """The names of the cases in the table, and the notes under it."""
    table, _, notes = traffic("--cases", "cases.csv", file=file).partition("\n\n")
    return [line.split()[0] for line in table.splitlines()[2:]], notes.splitlines()


@pytest.mark.parametrize("label", ["summarizer", "reduce_sum", "consumer", "total_proj", ""])
def test_a_label_that_only_looks_like_a_total_is_a_case(traffic, label):
    first = "layer,batch,m,n,k\nfirst,2,512,512,512\n"
    assert planned(traffic, f"{first}{label},2,512,512,512\n")[0] == ["b2_m512_n512_k512"] * 2
    names, notes = planned(traffic, f"{first}second,1,1,1,1\n{label},3,513,513,513\n")
    assert names[2] == "b3_m513_n513_k513"
    assert notes[1] == "cases.csv, line 4: planned as a case, though it may be a total"


def test_the_report_names_all_that_was_ignored(traffic):
    file = "layer,batch,m,n,k,,\nup,1,2,3,4,x,\nDecoder\n\nsum,5,6,7,8\nSum,6,8,10,12\n"
    assert planned(traffic, file) == (
        ["b1_m2_n3_k4", "b5_m6_n7_k8"],
        [
            "cases.csv: ignored the columns 'layer', number 6",
            "cases.csv, line 3: ignored, as it has no sizes",
            "cases.csv, line 5: planned as a case, though it may be a total",
            "cases.csv, line 6: ignored, as the total of the cases above",
        ],
    )


def test_a_row_that_fits_the_header_is_shown_as_it_was_read(traffic, capsys):
    note = "cases.csv: ignored the column 'note'"
    file = "batch,m,n,k,note\n32,8,192,4096,7168\n"
    assert planned(traffic, file) == (["b32_m8_n192_k4096"], [note])
    assert main(["traffic", "--cases", "cases.csv", "--format", "json"]) == 0
    out, error = capsys.readouterr()
    assert (json.loads(out)[0]["n"], error) == (192, f"{note}\n")


def test_a_columns_name_is_printed_as_text_in_any_encoding(traffic, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    traffic("--cases", "cases.csv", file="batch,m,n,k,\x1b[31m层\n1,2,3,4,x\n")
    assert stdout.buffer.getvalue().endswith(rb"the column '\x1b[31m\u5c42'" + b"\n")


def test_the_work_grows_no_faster_than_the_file(traffic):
    def calls(rows):
        file = "layer,batch,m,n,k\n" + "".join(f"sum,1,2,3,{k + 1}\n" for k in range(rows))
        with cProfile.Profile() as profile:
            traffic("--cases", "cases.csv", file=file)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 5 * calls(200)


BAD_FILES = {
    'no header with the columns batch, m, n, k: it must be saved as "CSV': CLEAN.encode("utf-16"),
    "the nearest lacks batch": CLEAN.replace("batch", "b"),
    "more than one column named m": CLEAN.replace("k\n", "k,M\n"),
    "no cases under its header": "batch,m,n,k\n,,,\n",
    "line 4: k must be a positive whole number in plain digits, got ''": CLEAN + "1,2,3\n",
    "line 5: m must be a positive whole number in plain digits, got '#REF!'": (
        "Title\n" + CLEAN + "1,#REF!,3,4\n"
    ),
    "got '2.5'": CLEAN + "1,2.5,3,4\n",
    "got '2.5e0'": CLEAN + "1,2.5e0,3,4\n",
    "got '8,19'": CLEAN + '1,"8,19",3,4\n',
    "got '-2'": CLEAN + "1,-2,3,4\n",
    "line 4: batch must be from 1 to 4294967296, got 0": CLEAN + "0,2,3,4\n",
    "line 4: not even one panel": CLEAN + "1,8192,8192,200000\n",
    "m is '1.31E+05', which may be rounded": CLEAN.replace("131072", "1.31E+05"),
    "m is '131.072', where '.' could mark thousands or": CLEAN.replace("131072", "131.072"),
    "m is '32.000', where '.' could": "batch;m;n;k\n1;32.000;3;4\n",
    "m is '32,000', where ',' could": "batch;m;n;k\n1;32,000;3;4\n",
    "line 3: 5 cells, but the header has 4": CLEAN.replace("131072", "131,172"),
    "line 3: 7 cells, but the header has 6": NOTED.replace("131072", "131,172"),
    "line 3: 131,072 has an unquoted thousands mark": CLEAN.replace("131072", "131,072"),
    '4,096 has an unquoted thousands mark, which makes two cells of it; write 4096 or "4,096"': (
        "batch,m,n,k,note\n32,4,096,4096,7168\n"
    ),
    "line 2: 1,024 has an unquoted": "batch,m,n,k,note\n32,4096,4096,1,024\n",
    "line 2: 2,048 has an unquoted": "tokens,batch,m,n,k,note\n2,048,32,4096,4096,7168\n",
    "line 2: a quote is out of place": NOTED.format("up", '"never closed'),
    "line 3: element_bytes is 1, but this run's is 2": (
        "batch,m,n,k,element_bytes\n1,2,3,4,\n1,2,3,4,1\n"
    ),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line_and_no_output(traffic, message):
    error = traffic("--cases", "cases.csv", "--output", "a.csv", file=BAD_FILES[message], status=1)
    assert "cases.csv" in error
    assert message in error
    assert not Path("a.csv").exists()


BAD_COMMANDS = {
    "give a CASE like": "",
    "CASE must be a name like b32_m8192_n4096_k7168, got 'b1_n2_m3_k4'": "b1_n2_m3_k4",
    "a file goes after --cases": "cases.csv",
    "b1_m0_n3_k4: m must be from 1": f"{GROUPED} b1_m0_n3_k4",
    "error: tile[0] must be from 1": f"{GROUPED} --tile 0 16",
    "error: cube_cores must be from 1": f"{GROUPED} --cube-cores -1",
    "No such file or directory": "--cases absent.csv",
    "--output would overwrite cases.csv": "--cases cases.csv --output cases.csv",
    "--output must be a file in a folder that exists": f"{GROUPED} --output absent/a.csv",
    "--output must end in .csv or .json": f"{GROUPED} --output a.xlsx",
}


@pytest.mark.parametrize("message", BAD_COMMANDS)
def test_a_bad_command_gets_one_line(traffic, message):
    assert message in traffic(*BAD_COMMANDS[message].split(), status=1)

import numpy as np
import pytest

from hf_optim.solvers import birkhoff

QAP = "2\n\n1 2\n3 4\n\n5 6\n7 8\n"
CITIES = "NODE_COORD_SECTION\n2 1.5 2\n1 0 0\n3 3e1 1\nEOF\n"


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "instance").write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return tmp_path / "instance"

    return write


def tsp(metric, body, n=3):
    return f"NAME : café\nCOMMENT: a: b\nTYPE: TSP (by us)\nDIMENSION : {n}\nEDGE_WEIGHT_TYPE:{metric}\n{body}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_qaplib_takes_any_whitespace(file, encoding):
    problem = birkhoff.read_qaplib(file(" 2 1\t2\r\n3\r\n4 5 6 7\n\n8", encoding))
    assert (problem.flows.tolist(), problem.distances.tolist()) == ([[1, 2], [3, 4]], [[5, 6], [7, 8]])


@pytest.mark.parametrize(
    ("metric", "body", "from_the_first"),
    [
        ("EUC_2D", CITIES, [3, 30]),  # 2.5 rounds up
        ("CEIL_2D", CITIES, [3, 31]),
        ("MAN_2D", CITIES, [4, 31]),
        ("MAX_2D", CITIES, [2, 30]),
        ("ATT", CITIES, [1, 10]),
        ("EUC_3D", "NODE_COORD_SECTION\n1 0 0 0\n2 1 2 2\n3 2 3 6", [3, 7]),
        # Half a degree of the equator is 55.7 km, and the way to a pole 10,019.1 km.
        ("GEO", "NODE_COORD_SECTION\n1 0 0\n2 0 -0.30\n3 90 0", [56, 10020]),
    ],
)
def test_tsplib_rounds_each_metric_its_own_way(file, metric, body, from_the_first):
    assert birkhoff.read_tsplib(file(tsp(metric, body))).distances[0].tolist() == [0, *from_the_first]


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("FULL_MATRIX", "0 1 2 3 1 0 4 5 2 4 0 6 3 5 6 0"),
        *((name, "1 2 3\n4 5 6") for name in ("UPPER_ROW", "LOWER_COL")),
        *((name, "1 2 4\n3 5 6") for name in ("LOWER_ROW", "UPPER_COL")),
        *((name, "0 1 2 3 0 4 5 0 6 0") for name in ("UPPER_DIAG_ROW", "LOWER_DIAG_COL")),
        *((name, "0 1 0 2 4 0 3 5 6 0") for name in ("LOWER_DIAG_ROW", "UPPER_DIAG_COL")),
    ],
)
def test_tsplib_reads_every_layout(file, layout, weights):
    body = f"EDGE_WEIGHT_FORMAT: {layout} \nEDGE_WEIGHT_SECTION\n{weights}\nDISPLAY_DATA_SECTION\n1 0 0\n"
    distances = birkhoff.read_tsplib(file(tsp("EXPLICIT", body, 4))).distances
    np.testing.assert_equal(distances, [[0, 1, 2, 3], [1, 0, 4, 5], [2, 4, 0, 6], [3, 5, 6, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the first number must be the number of items"),
        (QAP[:-2], "take 8 numbers, but there are 7"),
        (QAP + "9", "take 8 numbers, but there are 9"),
        (QAP.replace("3", "3,5"), "line 4: '3,5' is not a number"),
        (QAP.replace("3", "nan"), "line 4: 'nan' is not a number"),
        ("99999 1", "the limit is 2,000"),
    ],
)
def test_a_bad_qaplib_file_is_refused(file, text, message):
    with pytest.raises(ValueError, match=message):
        birkhoff.read_qaplib(file(text))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("TSP (by us)", "CVRP", "TSP or ATSP"),
        ("EUC_2D", "XRAY1", "EDGE_WEIGHT_TYPE is 'XRAY1'"),
        ("EUC_2D", "EXPLICIT", "EDGE_WEIGHT_FORMAT is None"),
        ("DIMENSION : 3\n", "", "DIMENSION must be"),
        ("3 3e1 1\n", "", "take 9 numbers, but there are 6"),
        ("3 3e1", "2 3e1", "city 3 is missing"),
        ("EOF", "FIXED_EDGES_SECTION\n1 2\n-1", "fixes edges"),
        ("EOF", "EOF\n4 1 1", "line 11: '4 1 1' is in no section"),
        ("EOF", "EOF\nDIMENSION: 2", "line 11: DIMENSION is given twice"),
    ],
)
def test_a_bad_tsplib_file_is_refused(file, old, new, message):
    with pytest.raises(ValueError, match=message):
        birkhoff.read_tsplib(file(tsp("EUC_2D", CITIES).replace(old, new)))


def test_a_code_page_must_be_named(file):
    path = file("COMMENT: Städte\n" + tsp("EUC_2D", CITIES), "latin-1")
    with pytest.raises(ValueError, match=r"line 1: .*`encoding`"):
        birkhoff.read_tsplib(path)
    assert birkhoff.read_tsplib(path, encoding="latin-1").n == 3

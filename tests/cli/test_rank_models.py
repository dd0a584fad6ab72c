import ast
import json
import runpy
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset

from hf_optim.tasks import rank_models
from tests.processes import ROOT

RECIPE = ROOT / "recipes" / "rank_models.py"
# In a cycle of three, each weight is proportional to the margin between the other two.
WEIGHTS = [3 / 6, 1 / 6, 2 / 6]
MATCHES = {("x", "y"): (6, 2, 2), ("x", "z"): (4, 6, 0), ("z", "y"): (1, 7, 2)}


def matches(header, verdicts):
    rows = [
        f"{a},{b},{verdict.format(a=a, b=b)}"
        for (a, b), counts in MATCHES.items()
        for verdict, count in zip(verdicts, counts, strict=True)
        for _ in range(count)
    ]
    return "\n".join([header, *rows])


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(RECIPE))["main"]

    def run(text, *flags, name="results.csv"):
        if text is not None:
            Path(name).write_text(text, encoding="utf-8")
        main([*(["--dataset_name", name] if name else []), *flags])
        return json.loads(Path("runs/rank_models/ranking.json").read_text(encoding="utf-8"))

    return run


def weights_of(record):
    return [row["weight"] for row in sorted(record["models"], key=lambda row: row["model"])]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (",x,y,z\nx,,0.7,0.4\ny,0.3,,0.8\nz,0.6,0.2,", ""),
        ("Win rates\n\nmodel;z;y;x\nx;0,4;0,7;-\ny;0,8;-;\nz;-;;", ""),
        ("model,x,y,z\nx,50%,70%,40 %\ny,30%,50%,80%\nz,60%,20%,50%", ""),
        ("model,x,y,z\nx,0,70,40\ny,30,0,80\nz,60,20,0", "--cells percents"),
        ("model,x,y,z\nx,0,7,2\ny,3,0,16\nz,3,4,0", "--cells wins"),
        ("Model A,Model B,Win rate\nx,y,0.7\nz,x,0.6\ny,z,0.8", ""),
        (matches("model_a,model_b,winner", ["model_a", "model_b", "tie (bothbad)"]), ""),
        (matches("l,r,won", ["{a}", "{b}", "Draw"]), "--dataset_columns model_a=l model_b=r winner=won"),
        ("winner,loser\n" + "x,y\n" * 7 + "y,x\nz,x\n" * 3 + "x,z\ny,z\ny,z\n" * 2 + "z,y\n", ""),
    ],
)
def test_the_recipe_reads_each_layout(recipe, text, flags):
    assert weights_of(recipe(text, *flags.split())) == pytest.approx(WEIGHTS, abs=1e-6)


def test_rows_in_memory_are_ranked_without_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = Dataset.from_dict({"left": list("xzy"), "model_b": list("yxz"), "win_rate": [0.7, 0.6, 0.8]})
    ranking = rank_models(rows, dataset_kwargs={"columns": {"model_a": "left"}})
    assert weights_of(vars(ranking)) == pytest.approx(WEIGHTS, abs=1e-6) and not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="to_dict"):
        rank_models(rows.to_pandas())


@pytest.mark.parametrize("form", ["json", "parquet", "excel"])
def test_the_recipe_reads_other_formats(recipe, form):
    frame = pd.DataFrame({"model_a": list("xzy"), "model_b": list("yxz"), "win_rate": [0.7, 0.6, 0.8]})
    name = "pairs." + form.replace("excel", "xlsx")
    getattr(frame, f"to_{form}")(name)
    assert weights_of(recipe(None, name=name)) == pytest.approx(WEIGHTS, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("model_a,model_b,winner\nx,y,x\nx,y,z", "", "line 3: `winner` is 'z'"),
        ("model_a,model_b,winner\nx,,x", "", "line 2: `model_b` is None"),
        ("winner,loser\nx,y\ny,z", "", "1 of the pairs never met, such as 'x' and 'z'"),
        ("winner,loser\nx,y", "--cells wins", "does not apply"),
        ("winner,loser\nx,y\ny,X", "", "'X' and 'x' differ only in case"),
        ("winner,loser\n\u00e9,e\u0301", "", "at least two models"),
        ("winner,loser\nx,x", "", "at least two models"),
        ("winner,loser\nx,y", "--dataset_columns model_a=left", "no column 'left'"),
        ("model_a,model_b,win_rate\nx,y,0.7\nx,y,0.6", "", "line 3: 'x' against 'y' is given twice"),
        ("model,x,y\nx,,70\ny,30,", "", "line 2: .*--cells percents"),
        ("model,x,y\nx,,0.7\nw,0.3,", "", r"differ in \['w', 'y'\]"),
        ("prompt,answer\nhello,hi", "", "Give matches"),
        ("", "", "no rows"),
    ],
)
def test_the_recipe_names_what_is_wrong(recipe, text, flags, message):
    with pytest.raises(ValueError, match=message):
        recipe(text, *flags.split())


def test_the_recipe_says_what_it_left_out_and_prints_names_as_text(recipe, capsys):
    record = recipe("winner,loser\nx\x1b[2J,y\ny,z\ny,y", "--unplayed", "even")
    output = capsys.readouterr().out
    assert "left out 1 of a model against itself" in output and "\x1b" not in output
    assert record["models"][0]["model"] == "x\x1b[2J"


def test_the_demo_gives_no_weight_to_the_highest_mean_win_rate(recipe):
    record = recipe(None, name="")
    leader = max(record["models"], key=lambda row: row["mean_win_rate"])
    assert (leader["model"], leader["weight"]) == ("bully", pytest.approx(0)) and record["format_version"] == 1
    assert {row["model"] for row in record["models"][:3]} == {"careful", "concise", "creative"}


def test_the_call_imports_no_model_library():
    """Follows the import statements, since a fresh interpreter would take seconds."""
    seen, files = set(), [ROOT / "hf_optim" / "tasks" / "model_ranking.py"]
    while files:
        for node in ast.walk(ast.parse(files.pop().read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                paths = [tuple(f"{prefix}{alias.name}".split(".")) for alias in node.names]
                new = {path[:end] for path in paths for end in range(1, len(path) + 1)} - seen
                seen |= new
                # The package's own `__init__` loads its names on first use.
                ours = [ROOT.joinpath(*path) for path in new if path[0] == "hf_optim" and len(path) > 1]
                files += [f for path in ours for f in (path.with_suffix(".py"), path / "__init__.py") if f.is_file()]
    assert ("numpy",) in seen and seen.isdisjoint([("transformers",), ("trl",), ("peft",), ("accelerate",)])


def test_the_recipe_names_the_columns_that_it_did_not_read(recipe, capsys):
    recipe("winner,loser,judge\nx,y,me")
    assert "the columns ['judge'] were not read" in capsys.readouterr().out


@pytest.mark.parametrize("column", ["count", "is_tie"])
def test_a_column_that_would_change_the_ranking_is_not_passed_over(recipe, column):
    with pytest.raises(ValueError, match=column):
        recipe(f"winner,loser,{column}\nx,y,1\ny,x,100")


@pytest.mark.parametrize("has_owner", [True, False])
def test_another_ranking_is_not_replaced_unasked(recipe, has_owner):
    first = recipe("winner,loser\nx,y")
    if not has_owner:  # as an earlier release left the folder
        Path("runs/rank_models/_owner.json").unlink(missing_ok=True)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        recipe("winner,loser\ny,x")
    assert recipe("winner,loser\nx,y") == first != recipe("winner,loser\ny,x", "--overwrite_output_dir")

from pathlib import Path

import pytest

import tilewright as tw
from tilewright.nightly.plan import read_plan
from tilewright.options.config import Options

MODEL = '[[model]]\npath = "a.onnx"\n'


def plan_of(text, encoding="utf-8"):
    path = Path("my nights/n.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding, newline="\r\n")
    return read_plan(path, Options())


def test_the_example_is_valid():
    plan = read_plan(Path(__file__).parents[2] / "configs/nightly.toml", Options())
    assert [entry.name for entry in plan.model] == ["encoder", "classifier"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_read(encoding, tmp_path):
    top = 'time = "1h30m"\nregression = "2%"\ntrials = 7\ndims = {a = 1}\n'
    plan = plan_of(f'{top}{MODEL}[[model]]\npath = "~/modèle 2.onnx"\ndims = {{b = 2}}', encoding)
    first, second = plan.model
    assert (plan.time, plan.regression) == (5400, 0.02)
    assert (first.name, first.trials, first.time) == ("a", 7, None)
    assert (first.path, first.db) == tuple(
        str(tmp_path / "my nights" / name) for name in ("a.onnx", "tilewright.db")
    )
    assert (second.path, second.dims) == (str(Path.home() / "modèle 2.onnx"), {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"regresion = 0.1\n{MODEL}", "regresion: .*Did you mean 'regression'"),
        (f"{MODEL}{MODEL}trails = 5", "number 2, trails: .*Did you mean 'trials'"),
        (f'{MODEL}output = "x"', "Move it above the first table"),
        (f'{MODEL}name = "../up"', "cannot name a file"),
        (f'{MODEL}target = "znver"', "target: .*Did you mean"),
        (MODEL * 2, "two models are named 'a'"),
        ('[model]\npath = "a.onnx"', "double brackets"),
        ("[[model]]\ntrials = 5", "path: this key is needed"),
        ("", "model: this key is needed"),
    ],
)
def test_a_mistake_is_named_before_any_work(text, message):
    with pytest.raises(tw.TilewrightError, match=message):
        plan_of(text)

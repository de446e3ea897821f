from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli.options import gather
from tilewright.options.config import read_options

TEXT = """db = "données/a b.db"
time = "1h30m"
dims = { a = 4, b = "1:9", c = [2, 3] }
shapes.x = "1x3"
"""


def written(text, encoding="utf-8"):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/a.toml").write_bytes(text.encode(encoding))
    return Path("conf/a.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_read(encoding):
    options = read_options(written(TEXT.replace("\n", "\r\n"), encoding))
    assert (options.db, options.time) == ("conf/données/a b.db", 5400)
    assert (options.dims, options.shapes) == ({"a": 4, "b": [1, 9], "c": [2, 3]}, {"x": [1, 3]})


@pytest.mark.parametrize("time", ['"90m"', '"1.5 H"', '"1 hour 30 min"', "5400", '"5400"'])
def test_a_duration_has_many_spellings(time):
    assert read_options(written(f"time = {time}")).time == 5400


def test_flags_overrule_the_file_and_replace_its_budget():
    options = gather(written(TEXT), dims=["a=5"], trials=7)
    assert (options.dims["a"], options.dims["b"], options.trials, options.time) == (
        5,
        [1, 9],
        7,
        None,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trails = 5", "trails: there is no such key. Did you mean 'trials'"),
        ("threads = 0", "threads: .*greater than 0"),
        ("trials = true", "trials: .*integer"),
        ('time = "later"', "time: 'later' is not a duration"),
        ('math = "quick"', "math: .*'fast' or 'strict'"),
        ("time = true", "time: .*number"),
        ('time = "5ms"', "time: '5ms' is not a duration"),
        ('db = "~no-such-user/a.db"', "no known home folder"),
        ("trials 5", "not valid TOML.*line 1"),
        ("version = 2", "newer Tilewright"),
    ],
)
def test_a_mistake_names_its_key(text, message):
    with pytest.raises(tw.TilewrightError, match=message):
        read_options(written(text))

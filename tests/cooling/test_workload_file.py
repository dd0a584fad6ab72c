import gzip
import re

import numpy as np
import pytest

from hf_optim.cooling import read_workload

HEADER = "time_s,cdu1_kw,wet_bulb_c\n"
PLAIN = "time_s,cdu1_kw,cdu2_kw,wet_bulb_c\n0,900,450.9,5\n15,1800,90,-2.5\n"
GROUPS = "cabinet1_group1_kw,cabinet1_group2_kw,cabinet1_group3_kw,wet_bulb_c"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "day.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workload(tmp_path / "day.csv", **options)

    return read


def at_times(name, times, loads=(10, 40, 20)):
    return f"{name},{GROUPS}\n" + "".join(f"{t},{load},1,2,{load / 2}\n" for t, load in zip(times, loads, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        gzip.compress(PLAIN.encode(), mtime=0),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "\ufeffHall 2, April\n\n" + PLAIN.replace(",", ";").replace(".", ",") + ";;;\n",
        "Time [min];CDU 2 (MW);CDU 1 load (W);Wet-bulb (°F)\n0;0,4509;900 000;41\n0,25;0,09;1 800 000;27,5\n",
        "TimeMs, Cdu9PowerKw, Cdu10PowerKW, T_wb_K\n15000, 1800, 90, 270.65\n0, 900, 450.9, 278.15\n",
        "Date,Time,cdu1_kW,cdu2_kW,WbDegC\n7 Apr 2024,11:59:50 PM,900,450.9,5\n8 Apr 2024,12:00:05 AM,1800,90,-2.5",
    ],
    ids=["plain", "gzip", "utf-16", "title", "units", "newest first", "date and time"],
)
def test_every_spelling_gives_the_same_workload(read, content):
    workload = read(content)
    np.testing.assert_allclose(workload.loads, np.repeat([[[100], [50.1]], [[200], [10]]], 3, axis=-1))
    np.testing.assert_allclose(workload.wet_bulb, [5, -2.5])


def test_a_cdus_load_is_shared_with_the_published_delays(read, caplog):
    rows = "".join(f"{15 * row},{9000 + 90 * row},broken,5\n" for row in range(3700))
    workload = read("time_s,cdu01_w,cdu02_w,wetbulb_c\n" + rows, cabinets=1)
    expected = 1 + (np.arange(3700)[:, None] - [0, 1800, 3600]) % 3700 / 100
    np.testing.assert_allclose(workload.loads, expected[:, None])
    assert not caplog.text


def test_groups_are_ordered_by_their_numbers(read):
    names = [f"Rack {rack} blade group {group} (kW)" for group in (2, 1, 0) for rack in (10, 9)]
    content = f"t_s,{','.join(names)},wb_c\n0,6,3,5,2,4,1,7\n"
    assert read(content).loads.tolist() == [[[1, 2, 3], [4, 5, 6]]]
    assert read(content, cabinets=1).loads.tolist() == [[[1, 2, 3]]]


def test_options_name_columns_and_units(read, caplog):
    content = "Zeit;Ost;West;Süd;Feuchtkugel;cdu1_kw\n0;1000;2000;3000;280;1\n0,5;4000;5000;6000;281;1\n"
    columns = {"time": "zeit", "groups": ["Süd", "Ost", "West"], "wet_bulb": "Feuchtkugel"}
    units = {"time": "min", "load": "W", "wet_bulb": "K"}
    workload = read(content.encode("cp850"), columns=columns, units=units, encoding="cp850")
    assert workload.loads[:, 0].tolist() == [[3, 1, 2], [3, 1, 2], [6, 4, 5], [6, 4, 5]]
    np.testing.assert_allclose(workload.wet_bulb, [6.85, 7.35, 7.85, 7.85])
    assert not caplog.text


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["2024-03-31T01:59:30+01:00", "2024-03-31T03:00:00+02:00", "2024-03-31T01:00:30Z"], {}),
        (["07/04/2024 10:00", "07/04/2024 10:00:30", "07/04/2024 10:01"], {}),
        (["12/04/2024 23:59:30", "13/04/2024", "13/04/2024 00:00:30"], {}),
        (["07.04.24 23:59:30", "08.04.24 00:00:00", "08.04.24 00:00:30"], {}),
        (["2024/04/07 23:59:30", "2024/04/08 00:00:00", "2024/04/08 00:00:30"], {"day_first": True}),
        (["4/7/2024 23:59:30", "4/8/2024 0:00", "4/8/2024 0:00:30"], {"day_first": False}),
        (["7/4/2024 23:59:30", "8/4/2024 0:00", "8/4/2024 0:00:30"], {"day_first": True}),
        (["23:59:30", "24:00", "24:00:30"], {}),
        ([45389 + seconds / 86400 for seconds in (0, 30, 60)], {"units": {"time": "d"}}),
    ],
)
def test_dates_half_a_minute_apart_give_two_steps_each(read, times, options):
    workload = read(at_times("Timestamp", times), **options)
    np.testing.assert_allclose(workload.loads[:, 0, 0], [10, 10, 40, 40, 20, 20], rtol=1e-6)
    np.testing.assert_allclose(workload.wet_bulb, [5, 12.5, 20, 15, 10, 10], rtol=1e-6)


def test_resampling_equals_the_mean_over_single_seconds(read):
    rng = np.random.default_rng(0)
    lengths, loads = rng.integers(1, 40, 50), rng.uniform(0, 80, 50)
    lengths[-1] = np.median(lengths[:-1])
    each_second = np.repeat(loads, lengths)
    expected = [each_second[start : start + 15].mean() for start in range(0, len(each_second), 15)]
    workload = read(at_times("time_s", 1_700_000_000 + lengths.cumsum() - lengths, loads))
    np.testing.assert_allclose(workload.loads[:, 0, 0], expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (at_times("time_s", [0, 15, 30, 900], [1, 2, 3, 4]), "line 5: `time_s` jumps by 870 s"),
        ("time_s,cdu1_kw,total_kw,wb_c\n0,900,900,5", "the columns ['total_kw'] are not read"),
    ],
)
def test_doubts_are_spoken(read, caplog, content, message):
    read(content)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "has no rows"),
        (HEADER + "0,900,5\n15,,5", {}, "line 3: `cdu1_kw` is empty"),
        (HEADER + "0,900,5\n15,900,n/a", {}, "line 3: `wet_bulb_c` is 'n/a'"),
        (HEADER + "0,900000,5", {}, "line 2: `cdu1_kw` is 900000 kW"),
        (HEADER + "0,-1,5", {}, "line 2: `cdu1_kw` is -1 kW"),
        (HEADER + "0,900,280", {}, "line 2: `wet_bulb_c` is 280 °C"),
        (HEADER + '0,"1,200",5', {}, "may mean 1.200 or 1200"),
        (HEADER + "0,900,5\n0,900,5", {}, "line 3: `time_s` is not later than in line 2"),
        (HEADER + "0,900,5\n1e12,900,5", {}, "line 3: `time_s` is over 366 days"),
        ("time_s,cdu1,wb_c\n0,900,5", {}, "line 1: `cdu1` has no unit"),
        ("time_s,cdu1_kw,wet bulb\n0,900,5", {}, "`wet bulb` has no unit"),
        ("time_s,cdu1_kw,dry_bulb_c\n0,900,5", {}, "holds the wet bulb"),
        ("time_s,east_kw,wb_c\n0,900,5", {}, "holds a load"),
        ("time_s,cdu1_kw,cdu01_w,wb_c\n0,900,900,5", {}, "hold the same load"),
        ("time_s,timestamp,cdu1_kw,wb_c\n0,0,900,5", {}, "may each be the time"),
        ("time_s,rack1_g1_kw,rack1_g2_kw,wb_c\n0,9,9,5", {}, "cabinet 1 has 2 blade groups"),
        (f"time_s,cdu1_kw,{GROUPS}\n0,9,1,1,1,5", {}, "of CDUs and of blade groups"),
        (at_times("time", [0, 15, 30]), {}, "`time` has no unit"),
        ("time_s,cdu1_kw,cdu2_lod_kw,wb_c\n0,900,900,5", {}, "cdu2_lod_kw"),
        ("time_s;cdu1_w;wb_c\n0;977.571;5", {}, "no load is above"),
        (at_times("time", ["1/2/2024 23:00", "1/3/2024 0:00", "1/3/2024 1:00"]), {}, "Pass `day_first`"),
        (at_times("time", ["2024-04-07", "15", "2024-04-09"]), {}, "line 3: `time` is '15'"),
        (at_times("time", ["2024-04-07", "2024-04-08T00:00Z", "2024-04-09"]), {}, "a time zone, or none"),
        (PLAIN, {"cabinets": 3}, "loads for 2 cabinets"),
        (PLAIN, {"units": {"load": "W"}}, "`cdu1_kw` is in kW, but `units` says W"),
        (PLAIN, {"units": {"load": "hp"}}, "`units` has 'load': 'hp'"),
        (PLAIN, {"columns": {"cdus": ["east"]}}, "`columns` names 'east'"),
        (PLAIN, {"columns": {"cdus": ["cdu1_kw", "cdu1_kw"]}}, "appears twice"),
        (PLAIN, {"columns": {"loads": []}}, "`columns` has the keys"),
        (PLAIN, {"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_errors_name_the_place_and_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content, **options)


@pytest.mark.parametrize(
    ("times", "message"),
    [(["2024-03-10 01:59:45 EST", "2024-03-10 03:00:00 EDT"], "offsets"), (["23:59:45", "00:00:00"], "midnight")],
)
def test_a_clock_that_jumps_is_refused(tmp_path, times, message):
    (tmp_path / "day.csv").write_text("time,cdu1_kw,wet_bulb_c\n" + "".join(f"{time},500,10\n" for time in times))
    with pytest.raises(ValueError, match=message):
        read_workload(tmp_path / "day.csv")

import contextlib

import pytest
from hypothesis import given, strategies as st

import qubicml
from qubicml.files.qubicsoft_dict import KNOWN, parse_dict, settings_from_dict

CLEAN = "config = 'TD'\nfilter_nu = 150e9\nnside = 64\nlatitude = -24.5\nnpointings = 100\n"


def read(tmp_path, text, name="settings.dict", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return qubicml.read_settings(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "   # Δν = 'x' \\\n\t "),
        CLEAN.replace("150e9", "150 * \\ \n   1e9").replace("-24.5", "-(24 + 30. / 60)"),
        CLEAN.replace("64", "2**6").replace("100", "1e2"),
        "nside = 8\n" + CLEAN + "nf_sub = 16\nnf_recon = [2, 4]\nMultiBand = False",
        CLEAN + "optics = 'CalQubic_Optics_v3_TD_150.txt'\nprimbeam = 'CalQubic_PrimBeam_vX.fits'",
        CLEAN + "primbeam = 'CalQubic_PrimBeam_vx.fits'\nanalytical = False\ndead_time = 70",
    ],
)
def test_a_dict_as_people_write_it(tmp_path, text):
    assert read(tmp_path, text).model_dump() == read(tmp_path, CLEAN).model_dump()


def test_every_dict_that_qubicsoft_ships(shared):
    found = {
        path.stem: qubicml.read_settings(path)
        for path in (shared / "qubic" / "dicts").glob("*.dict")
    }
    assert found["td"].instrument.peak_fwhm_deg == 0.93
    assert found["explanatory"].scan.kind == "repeat"
    assert found["pipeline_demo"].sky.nside == 256
    chosen = found["spectroimaging_article"].instrument
    assert (chosen.type, chosen.sub_bands, chosen.maps, chosen.kmax) == ("MB", 16, 4, 8)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nsdie = 8", "did you mean 'nside'"),
        ("nside = 100", "nside: must be a power of two"),
        ("filter_nu = 150", "filter_nu.*Hz"),
        ("filter_nu = 150e3", "filter_nu.*Hz"),
        ("filter_nu = 220e9", "demonstrator"),
        ("kind = 'QU'", "kind"),
        ("ripples = True", "ripples"),
        ("absolute = True", "absolute"),
        ("MultiBand = 'False'", "MultiBand must be True or False"),
        ("polarizer = False", "polariser"),
        ("sweeping_pointing = True\nfix_azimuth = {'apply': True}", "fix_azimuth"),
        ("random_pointing = True\nrepeat_pointing = True", "only one"),
        ("dtheta = 1,5", "dtheta"),
        ("dtheta = 9**9**9**9", "line 6"),
        ("config = FI", "line 6, config"),
        ("import os", "line 6"),
        ("nside 64", "line 6"),
    ],
)
def test_dict_refusals_name_the_cause(tmp_path, line, cause):
    with pytest.raises(qubicml.InputError, match=f"settings.dict: .*{cause}"):
        read(tmp_path, CLEAN + line)


@pytest.mark.parametrize("asked, maps", [("[1, 3, 5]", 5), ("4", 3)])
def test_a_number_of_maps_that_cannot_be_made_is_replaced_aloud(tmp_path, asked, maps):
    with pytest.warns(UserWarning, match=f"using {maps}"):
        settings = read(tmp_path, CLEAN + f"MultiBand = True\nnf_sub = 15\nnf_recon = {asked}")
    assert (settings.instrument.sub_bands, settings.instrument.maps) == (15, maps)


def test_a_dict_is_never_run(tmp_path):
    with pytest.raises(qubicml.InputError, match="line 1, nside"):
        read(tmp_path, f"nside = open({str(tmp_path / 'made')!r}, 'w')")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[sky]\nnsides = 8", "did you mean 'sky.nside'"),
        ("nside = 8", "did you mean 'sky.nside'"),
        ("[instrument]\nfrequency_ghz = 150e9", "instrument.frequency_ghz.*GHz"),
        ("[instrument]\nfrequency_ghz = 150e3", "instrument.frequency_ghz.*GHz"),
        ("[scan]\nradius_deg = nan", "scan.radius_deg"),
        ("# nothing", "holds no settings"),
        ("[sky", "line 1|end of document"),
    ],
)
def test_toml_refusals_name_the_cause(tmp_path, text, cause):
    with pytest.raises(qubicml.InputError, match=cause):
        read(tmp_path, text, "settings.toml")


def test_toml_takes_a_bare_date(tmp_path):
    assert (
        read(tmp_path, "[scan]\nstart = 2023-10-05T05:00:00+02:00", "a.toml").scan.start
        == "2023-10-05 03:00:00"
    )


def test_other_encodings_are_named(tmp_path):
    with pytest.raises(qubicml.InputError, match="UTF-8"):
        read(tmp_path, CLEAN, encoding="utf-16")


def test_a_calibration_file_that_is_not_built_in_is_asked_for(tmp_path):
    for line in ("beam_shape = 'fitted_beam'", "detarray = 'mine.fits'"):
        with pytest.raises(qubicml.InputError, match="--calibration"):
            qubicml.Acquisition(read(tmp_path, CLEAN + line))


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
)


@given(
    st.text("nside=0123456789.e+-*/()[]{},:'\\#\n ", max_size=40),
    st.dictionaries(st.sampled_from(KNOWN), LITERALS, max_size=3),
)
def test_any_text_gives_settings_or_an_input_error(noise, values):
    for text in (
        noise,
        f"nside = {noise}",
        "\n".join(f"{key} = {value!r}" for key, value in values.items()),
    ):
        with contextlib.suppress(qubicml.InputError):
            assert isinstance(settings_from_dict(parse_dict(text)), qubicml.Settings)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamprof.predict.allocator.settings import MIB, Settings, parse_settings, recorded_settings


@pytest.mark.parametrize(
    ("conf", "size", "rounded"),
    [
        ("", 1, 512),
        ("", 512, 512),
        ("", 1200, 1536),
        ("roundup_power2_divisions:1", 65 * MIB + 1, 65 * MIB + 512),
        ("roundup_power2_divisions:2", 1200, 1536),
        ("roundup_power2_divisions:4", 1200, 1536),  # not above 512 bytes times the divisions
        ("roundup_power2_divisions:4", 1200 * MIB, 1280 * MIB),
        ("roundup_power2_divisions:4", 1024 * MIB, 1024 * MIB),
        ("roundup_power2_divisions:4", 1793 * MIB, 2048 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 33 * MIB, 36 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 65 * MIB, 72 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 129 * MIB, 129 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 257 * MIB, 320 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 513 * MIB, 768 * MIB),
        ("roundup_power2_divisions:[64:8,256:4,>:2]", 2**40 + 1, 3 * 2**39),
    ],
)
def test_requests_are_rounded_as_pytorch_rounds_them(conf, size, rounded):
    assert parse_settings(conf).rounded(size) == rounded


def test_spaces_a_last_comma_and_spelt_out_defaults_change_nothing():
    assert parse_settings(" max_split_size_mb : 64 ,") == Settings(max_split=64 * MIB)
    assert parse_settings("backend:native,expandable_segments:False") == Settings()


def test_settings_outside_the_model_are_accepted_and_remembered():
    settings = parse_settings("garbage_collection_threshold:0.6,max_split_size_mb:128")
    assert settings.ignored == ("garbage_collection_threshold",)


@pytest.mark.parametrize(
    ("conf", "fault"),
    [
        ("max_split_size:64", "'max_split_size' is not a setting"),
        ("max_split_size_mb=64", "is not NAME:VALUE"),
        ("max_split_size_mb:", "is not NAME:VALUE"),
        ("max_split_size_mb:19", "at least 20"),
        ("max_split_size_mb:-1", "whole number"),
        ("max_split_size_mb:²", "whole number"),
        ("max_split_size_mb:32,large_segment_size_mb:64", "at least 64"),
        ("large_segment_size_mb:10", "at least 11"),
        ("expandable_segments:true", "True or False"),
        ("roundup_power2_divisions:3", "powers of two"),
        ("roundup_power2_divisions:0", "at least 1"),
        ("roundup_power2_divisions:[3:2]", "powers of two"),
        ("roundup_power2_divisions:[64:2", "is not NAME:VALUE"),
        ("backend:cudaMallocAsync", "only backend:native"),
    ],
)
def test_a_bad_setting_is_refused_with_the_known_names(conf, fault):
    with pytest.raises(ValueError, match=f"{fault}.*expandable_segments, max_split_size_mb"):
        parse_settings(conf)


@given(
    divisions=st.lists(st.sampled_from([0, 2, 8]), min_size=16, max_size=16),
    expandable=st.booleans(),
    sizes=st.lists(st.integers(11, 99), min_size=3, max_size=3).map(sorted),
)
def test_settings_read_back_from_their_own_spelling(divisions, expandable, sizes):
    segment, rounding, split = (size * MIB for size in sizes)
    settings = Settings(expandable, split, tuple(divisions), segment, rounding)
    assert parse_settings(str(settings)) == settings


def test_a_snapshots_fields_outrank_the_text_that_was_last_set():
    recorded = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,max_non_split_rounding_mb:40,newer:1",
        "max_split_size": -1,
        "expandable_segments": True,
        "roundup_power2_divisions": {str(2**i): 4 for i in range(16)},
    }
    assert str(recorded_settings(recorded)) == (
        "expandable_segments:True,max_non_split_rounding_mb:40,roundup_power2_divisions:4"
    )


def test_damaged_recorded_settings_count_as_the_defaults():
    recorded = {
        "PYTORCH_ALLOC_CONF": [1],
        "max_split_size": "x",
        "roundup_power2_divisions": {"1": 3},
    }
    assert recorded_settings(recorded) == Settings()

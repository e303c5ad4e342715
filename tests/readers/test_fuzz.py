import pytest

from tests.readers.fuzzing import SEEDS, content_of, try_once


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_gets_a_result_or_one_line(tmp_path, seed):
    content = content_of(seed)
    for number in range(12 if len(content) < 2**16 else 3):
        try_once(tmp_path / "damaged", content, number)

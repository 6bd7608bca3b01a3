import pytest

from tests.support.corpora import read_rows, tone_corpus


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    manifest = tone_corpus(tmp_path_factory.mktemp("source") / "语音 data", 12, suffix=".flac")
    return [row | {"audio": str(manifest.parent / row["audio"])} for row in read_rows(manifest)]

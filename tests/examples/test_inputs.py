import numpy as np
import pytest
import soundfile
from transcribe import RATE, pieces, read_audio
from translate import PIECE, read_lines, sentences


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [("PCM_U8", 8000), ("PCM_16", 16000), ("PCM_24", 44100), ("PCM_32", 48000), ("FLOAT", 32000)],
)
def test_any_wav_becomes_one_channel_at_whispers_rate(tmp_path, kind, rate):
    soundfile.write(path := tmp_path / "a.wav", np.outer(tone(rate), [1.5, 0.5]), rate, kind)
    np.testing.assert_allclose(read_audio(path)[200:-200], tone(RATE)[200:-200], atol=0.02)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("Hello"), "as sound"),
        (lambda path: soundfile.write(path, [], RATE), "no sound"),
        (lambda path: soundfile.write(path, [0, np.nan], RATE, "FLOAT"), "not finite"),
    ],
)
def test_a_file_without_sound_is_refused(tmp_path, write, message):
    write(path := tmp_path / "a.wav")
    with pytest.raises(SystemExit, match=message):
        read_audio(path)


def test_long_sound_is_cut_in_its_pauses_and_loses_nothing():
    audio = np.random.default_rng(0).standard_normal(70 * RATE, np.float32)
    for second in (5, 23, 51):
        audio[second * RATE : (second + 1) * RATE] = 0
    cut = list(pieces(audio))
    assert (np.cumsum([len(piece) for piece in cut]) // RATE).tolist() == [23, 51, 70]
    np.testing.assert_array_equal(np.concatenate(cut), audio)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_keep_their_places(encoding):
    data = "Ask Mrs. Brontë first. Then go.\r\n\r\n \t\nOne\fline".encode(encoding)
    expected = [["Ask Mrs. Brontë first.", "Then go."], [], [], ["One line"]]
    assert [sentences(line) for line in read_lines(data)] == expected


def test_text_that_is_not_unicode_is_refused():
    with pytest.raises(SystemExit, match="UTF-8"):
        read_lines("Brontë wrote".encode("latin-1"))


def test_an_endless_sentence_is_cut_between_words():
    cut = sentences(line := " ".join(["and so on"] * 300))
    assert max(map(len, cut)) <= PIECE
    assert " ".join(cut) == line

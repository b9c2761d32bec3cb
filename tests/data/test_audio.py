import io
import struct
import tarfile
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from icefall_stable.data.audio import AudioError, count_channels, open_audio, read_audio, stream_audio
from icefall_stable.features.fbank import compute_fbank
from icefall_stable.features.resampling import change_speed, resample, resample_blocks
from tests.support.corpus import write_audio
from tests.support.media import write_media

BARE_MP3 = {"write_xing": "0", "id3v2_version": "0"}


def is_cut_short(path):
    with open_audio(path) as file:
        file.read()
        return file.is_cut_short


def sweep(rate, seconds):
    """No stretch of it is like another, so a shift by one sample shows."""
    time = np.arange(round(rate * seconds)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 15 * time) * time)).astype(np.float32)


def sine(rate, seconds=1.0, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_any_rate_and_stereo_become_16_khz_mono(tmp_path, rate):
    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * sine(rate), 0.5 * sine(rate)], axis=1), rate)
    samples = read_audio(tmp_path / "a.wav")
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:-200], sine(16000)[200:-200], atol=2e-3)
    part = read_audio(tmp_path / "a.wav", start=0.25, duration=0.5, channel=1)
    np.testing.assert_allclose(part[200:-200], 0.5 * sine(16000)[4200:11800], atol=2e-3)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
@pytest.mark.parametrize("block", [100, 4097])
def test_resampling_in_blocks_equals_resampling_at_once(rate, block):
    samples = np.random.default_rng(0).normal(size=20011).astype(np.float32)
    pieces = list(resample_blocks(np.split(samples, range(block, len(samples), block)), Fraction(16000, rate)))
    assert len(pieces) > 3
    np.testing.assert_allclose(np.concatenate(pieces), resample(samples, Fraction(16000, rate)), atol=1e-5)


@pytest.mark.skipif("MP3" not in soundfile.available_formats(), reason="this libsndfile has no MP3")
def test_mp3_is_decoded_without_seams_and_the_decoded_length_counts(tmp_path):
    path = tmp_path / "a.mp3"
    soundfile.write(path, sine(16000, 40), 16000)
    assert len(list(stream_audio(path))) > 1
    np.testing.assert_allclose(read_audio(path), soundfile.read(path, dtype="float32")[0], atol=1e-5)
    path.write_bytes(path.read_bytes()[:-300])
    assert soundfile.info(path).frames - 8000 < len(read_audio(path)) < soundfile.info(path).frames


@pytest.mark.skipif("MP3" not in soundfile.available_formats(), reason="this libsndfile has no MP3")
def test_parts_of_an_mp3_are_exact_and_print_nothing(tmp_path, capfd):
    loudness = np.resize(np.repeat([0.2, 1e-4], 5000), 20 * 16000)  # so that frames borrow bits from earlier ones
    soundfile.write(path := tmp_path / "a.mp3", np.random.default_rng(0).normal(0, loudness), 16000)
    whole = read_audio(path)
    for first in range(1, 300_000, 7001):
        np.testing.assert_allclose(read_audio(path, first / 16000, 0.5), whole[first : first + 8000], atol=1e-5)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("riff_size", "data_size"), [(None, 999_999), (0xFFFFFFFF, 0xFFFFFFFF), (0, 0), (36, 0), (8036, 8000)]
)
def test_a_wrong_length_in_a_wav_header_is_not_a_truncation(tmp_path, riff_size, data_size):
    contents = bytearray(write_audio(tmp_path / "a.wav").read_bytes())
    struct.pack_into("<I", contents, 40, data_size)
    if riff_size is not None:
        struct.pack_into("<I", contents, 4, riff_size)
    (tmp_path / "b.wav").write_bytes(contents)
    np.testing.assert_array_equal(read_audio(tmp_path / "b.wav"), read_audio(tmp_path / "a.wav"))
    assert not is_cut_short(tmp_path / "b.wav")


@pytest.mark.parametrize(
    ("suffix", "tag"),
    [
        ("wav", b""),
        ("ogg", b""),
        ("mp3", b""),
        ("mp3", b"ID3\3\0\0\0\0\1\0" + bytes(128)),
        *((one, b"") for one in ("aiff", "au", "nist", "rf64", "w64")),
    ],
    ids=["wav", "ogg", "mp3", "tagged-mp3", "aiff", "au", "nist", "rf64", "w64"],
)
def test_a_file_that_lost_its_end_is_told_from_a_whole_one(tmp_path, suffix, tag):
    if suffix.upper() not in soundfile.available_formats():
        pytest.skip(f"this libsndfile has no {suffix}")
    path = write_audio(tmp_path / f"a.{suffix}", "ONE TWO " * 9)
    whole = tag + path.read_bytes()
    for contents, cut_short in [(whole, False), (whole[: -len(whole) // 4], True)]:
        path.write_bytes(contents)
        assert is_cut_short(path) is cut_short


@pytest.mark.parametrize(("contents", "cause"), [(None, "does not exist"), (b"", "is empty"), (b"x" * 99, "as audio")])
def test_a_bad_file_is_named_with_its_cause(tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "a.wav").write_bytes(contents)
    with pytest.raises(AudioError, match=rf"a\.wav .*{cause}"):
        read_audio(tmp_path / "a.wav")


def test_a_part_of_a_file_that_cannot_be_sought_in(tmp_path):
    path = write_audio(tmp_path / "a.wav", rate=8000, subtype="GSM610")
    np.testing.assert_allclose(read_audio(path, 0.5, 0.5)[400:-400], read_audio(path)[8400:15600], atol=1e-3)


def test_some_of_the_channels(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile([0.125, 0.25, 0.75], (99, 1)), 16000)
    assert [read_audio(tmp_path / "a.wav", channel=one)[0] for one in (1, [1, 2], None)] == [0.25, 0.5, 0.375]


@pytest.mark.parametrize("start", [0, 0.5, 2.25])
def test_m4a_with_a_start_and_a_channel(tmp_path, start):
    soundfile.write(tmp_path / "a.wav", sides := np.stack([sine(44100, 4), sweep(44100, 4)], axis=1), 44100)
    write_media(tmp_path / "a.m4a", sides, rate=44100)
    coded, original = (read_audio(tmp_path / name, start, 1, channel=1) for name in ("a.m4a", "a.wav"))
    assert np.abs(coded - original).mean() < 0.01
    assert len(read_audio(tmp_path / "a.m4a", start=99)) == 0
    (tmp_path / "a.m4a").write_bytes(b"x" * 99)
    with pytest.raises(AudioError, match="cannot be read as audio"):
        read_audio(tmp_path / "a.m4a")


def test_changing_the_speed_changes_length_and_pitch():
    np.testing.assert_allclose(change_speed(sine(16000, 1.1), 1.1)[99:-99], sine(16000, 1, 484)[99:-99], atol=2e-3)


@pytest.mark.parametrize(("samples", "frames"), [(0, 0), (79, 0), (80, 1), (399, 2), (16000, 100)])
def test_silence_of_any_length_has_finite_features(samples, frames):
    features = compute_fbank(np.zeros(samples, np.float32))
    assert features.shape == (frames, 80)
    np.testing.assert_allclose(features, -15.942, atol=1e-3)


def encode(path, **options):
    """Six seconds whose first is the hardest to compress."""
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 16000), sine(16000, 5)])
    if path.suffix in (".ogg", ".opus"):
        soundfile.write(path, samples, 16000, format="OGG", subtype="OPUS" if path.suffix == ".opus" else "VORBIS")
        return path
    codec = {".mp3": "libmp3lame", ".webm": "libopus"}.get(path.suffix, "aac")
    return write_media(path, samples, codec=codec, options=options)


def test_an_mp3_with_a_varying_rate_and_no_length_is_read_to_its_end(tmp_path):
    parts = [
        write_media(
            tmp_path / "a.mp3", sweep(16000, seconds), codec="libmp3lame", bit_rate=bits, options=BARE_MP3
        ).read_bytes()
        for seconds, bits in [(1, 128000), (19, 24000)]
    ]
    (path := tmp_path / "a.mp3").write_bytes(b"".join(parts))
    assert soundfile.info(path).duration < 6
    whole = read_audio(path)
    assert len(whole) / 16000 == pytest.approx(20, abs=0.25)
    np.testing.assert_allclose(read_audio(path, 19, 0.5), whole[304000:312000], atol=1e-4)
    assert not is_cut_short(path)


@pytest.mark.parametrize("xing", ["0", "1"])
@pytest.mark.parametrize("tag", [b"", b"TAG" + bytes(125), b"APETAGEX" + b"cover" * 9000], ids=["none", "id3", "ape"])
def test_a_tag_at_the_end_of_an_mp3_is_neither_sound_nor_damage(tmp_path, xing, tag):
    path = encode(tmp_path / "a.mp3", write_xing=xing)
    path.write_bytes(path.read_bytes() + tag)
    assert len(read_audio(path)) / 16000 == pytest.approx(6, abs=0.15)
    assert not is_cut_short(path)


@pytest.mark.parametrize("tag", [b"ID3\3\0\0", b"id3 " + struct.pack("<I", 45000)])
def test_a_picture_at_the_end_of_a_wav_is_not_sound(tmp_path, tag):
    path = write_audio(tmp_path / "a.wav")
    np.testing.assert_array_equal(read_audio(path.read_bytes() + tag + b"cover" * 9000), read_audio(path))


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "opus", "aac", "mts"])
def test_files_that_were_joined_are_heard_one_after_another(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(b"".join(encode(path).read_bytes() for _ in range(4)))
    whole = read_audio(path)
    assert len(whole) / 16000 == pytest.approx(24, abs=0.6)
    np.testing.assert_allclose(read_audio(path, 21, 1), whole[21 * 16000 : 22 * 16000], atol=2e-3)
    assert not is_cut_short(path)


def test_joined_files_that_no_player_plays_are_refused(tmp_path):
    with pytest.raises(AudioError, match="joined end to end"):
        read_audio(2 * write_audio(tmp_path / "a.wav").read_bytes())


def test_containers_that_lost_their_ends(tmp_path):
    m4a, webm = encode(tmp_path / "a.m4a", movflags="faststart"), encode(tmp_path / "a.webm")
    longer_picture = write_media(tmp_path / "a.mkv", sine(16000), picture=9)
    assert not any(map(is_cut_short, [m4a, webm, longer_picture, encode(tmp_path / "live.webm", live="1")]))
    for path in (m4a, webm):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        assert is_cut_short(path)


def test_damaged_packets_leave_a_gap_and_are_reported(tmp_path):
    path = write_media(tmp_path / "a.m4a", sweep(16000, 6))
    whole, contents = read_audio(path), bytearray(path.read_bytes())
    contents[len(contents) // 3 : len(contents) // 2] = bytes(len(contents) // 2 - len(contents) // 3)
    path.write_bytes(contents)
    assert is_cut_short(path)
    np.testing.assert_allclose(read_audio(path)[-16000:], whole[-16000:], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp4", "aac", 16000),
        ("a.mov", "alac", 44100),
        ("a.mkv", "aac", 44100),
        ("a.mkv", "flac", 22050),
        ("a.webm", "libopus", 48000),
        ("a.flv", "aac", 44100),
        ("a.mts", "mp2", 32000),
    ],
)
def test_times_are_the_players_when_the_sound_starts_late_or_drops_out(tmp_path, name, codec, rate):
    picture = 24 * (name[2:] not in ("webm", "flv"))
    start, sound = 4 * bool(picture), sweep(rate, 7)
    pieces = {start: np.pad(sound, (0, rate)), start + 11: np.pad(sound, (rate, 0))}
    path = write_media(tmp_path / name, pieces, codec=codec, rate=rate, picture=picture)
    whole = read_audio(path)
    loud = np.flatnonzero(np.abs(whole) > 0.2) / 16000 - start
    gap = np.diff(loud).argmax()
    np.testing.assert_allclose(loud[[0, gap, gap + 1, -1]], [0, 7, 12, 19], atol=0.03)
    for first in (0, 1.5, 3.9, 10.77, 15.99, 16.3, 17.01):
        expected = whole[round(first * 16000) :][:24000]
        np.testing.assert_allclose(read_audio(path, first, 1.5), expected, atol=2e-3, err_msg=f"from {first}")


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        *(("wav", "pcm_s16le", 44100), ("flac", "flac", 22050), ("mp3", "libmp3lame", 44100), ("aac", "aac", 22050)),
        *(("opus", "libopus", 48000), ("wma", "wmav2", 22050), ("mka", "flac", 44100), ("avi", "libmp3lame", 22050)),
    ],
)
def test_a_part_is_that_part_of_the_whole(tmp_path, suffix, codec, rate):
    path = write_media(tmp_path / f"a.{suffix}", sweep(rate, 34), codec=codec, rate=rate, bit_rate=64000)
    whole = read_audio(path)
    if codec == "flac":
        np.testing.assert_allclose(whole[99:-99], sweep(16000, 34)[99:-99], atol=1e-3)
    for first in (0.013, 15.5, 19.37, 32.41):
        expected = whole[round(first * 16000) :][:16000]
        np.testing.assert_allclose(read_audio(path, first, 1), expected, atol=2e-3, err_msg=f"from {first}")
    assert not is_cut_short(path)


@pytest.mark.parametrize(("suffix", "codec"), [("flv", "aac"), ("webm", "libopus"), ("mp4", "aac"), ("mts", "mp2")])
def test_any_damage_gives_sound_or_a_message(tmp_path, suffix, codec):
    path = write_media(tmp_path / f"a.{suffix}", sweep(48000, 1), codec=codec, rate=48000)
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(60):
        contents = np.frombuffer(path.read_bytes(), np.uint8).copy()
        contents[generator.integers(generator.choice([60, 600, len(contents)]), size=9)] = generator.integers(256)
        try:
            outcomes.append(read_audio(contents.tobytes()).dtype.name)
        except AudioError:
            outcomes.append("refused")
    assert "float32" in outcomes and set(outcomes) <= {"float32", "refused"}


def test_all_tracks_are_heard_unless_their_languages_differ(tmp_path):
    first, second = np.full(8000, 0.25), np.repeat([0, 0.5], 8000)

    def heard(languages, **choice):
        path = write_media(tmp_path / "a.mkv", first, second, codec="flac", languages=languages)
        with open_audio(path, **choice) as file:
            return file.read()[[0, -1]].tolist(), file.note

    for languages in [(), ("eng", "eng"), ("und", "deu")]:
        assert heard(languages) == ([0.25, 0.5], "its 2 audio tracks are mixed; --track N takes one")
    assert count_channels(tmp_path / "a.mkv") == 2
    levels, note = heard(("eng", "deu"))
    assert levels == [0.25, 0.25] and "0 (eng), 1 (deu), only 0 is heard" in note
    assert heard(("eng", "deu"), track=1) == ([0, 0.5], "")
    twice = write_media(tmp_path / "twice.mkv", second, second, codec="flac")
    np.testing.assert_array_equal(read_audio(twice), second)
    for path in (tmp_path / "a.mkv", write_audio(tmp_path / "a.wav")):
        with pytest.raises(AudioError, match="there is no track 2"):
            read_audio(path, track=2)
    assert count_channels(write_media(tmp_path / "a.ogg", second, first, codec="libopus")) == 2


@pytest.mark.parametrize("gain", [1, 0.8])
def test_channels_that_cancel_are_heard(tmp_path, gain):
    sound = sweep(16000, 4)
    other = np.concatenate([gain * sound[:32000], -gain * sound[32000:]])
    soundfile.write(path := tmp_path / "a.wav", np.stack([sound, other], axis=1), 16000, "FLOAT")
    np.testing.assert_allclose(read_audio(path), sound * (1 + gain) / 2, atol=1e-6)
    np.testing.assert_array_equal(read_audio(path, 1.7, 1), read_audio(path)[27200:43200])


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "m4a", "webm", "aac"])
def test_bytes_and_file_objects_are_read_as_the_file_is(tmp_path, suffix):
    path = (write_audio if suffix in ("wav", "flac") else encode)(tmp_path / f"a.{suffix}")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(path, "a")
    with tarfile.open(tmp_path / "a.tar") as archive:
        for source in (path.read_bytes(), io.BytesIO(path.read_bytes()), archive.extractfile("a")):
            np.testing.assert_array_equal(read_audio(source, 0.5, 0.5), read_audio(path, 0.5, 0.5))
    with pytest.raises(AudioError, match="upload 7 cannot be read as audio"):
        read_audio(b"x" * 99, name="upload 7")


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nother.aac\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile other.aac\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, script):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.aac")
    (tmp_path / name).write_text(script)
    with av.open(name) as followed:
        assert next(followed.decode(audio=0)).samples
    (tmp_path / "list.mp4").write_text(script)
    for source in (name, "list.mp4", script.encode()):
        with pytest.raises(AudioError, match="cannot be read as audio"):
            read_audio(source)


def test_a_tag_that_is_not_utf_8_is_no_obstacle(tmp_path):
    clean = write_media(tmp_path / "clean.mov", sweep(16000, 1), codec="alac")
    with av.open(str(clean)) as container:
        encoder = container.metadata["encoder"].encode()
    (tmp_path / "latin.mov").write_bytes(clean.read_bytes().replace(encoder, b"\xe9" + encoder[1:]))
    assert np.array_equal(read_audio(tmp_path / "latin.mov"), read_audio(clean))

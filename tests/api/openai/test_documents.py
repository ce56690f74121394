import base64
import io

import numpy as np
import pytest
from PIL import Image

from foveal.mm.decode import decode, open_file
from tests.helpers import ask, document, encoded, file, image, locked, picture

PAGES = [picture(seed) for seed in range(3)]
PDF = document(PAGES)


def test_a_pdfs_pages_are_drawn_in_order():
    for number, page in enumerate(PAGES, 1):
        drawn = decode(PDF, 10**8, number)
        assert max(drawn.size) == 1024
        assert np.abs(np.asarray(drawn.resize(page.size), int) - np.asarray(page)).mean() < 4


@pytest.mark.parametrize(
    ("points", "max_pixels", "size"),
    [
        ((595, 842), 10**8, (1240, 1755)),
        ((4000, 2000), 10**8, (3508, 1754)),
        ((50, 50), 10**4, (99, 99)),
    ],
)
def test_a_page_is_drawn_at_150_dpi_within_bounds(points, max_pixels, size):
    assert decode(document([Image.new("RGB", points)]), max_pixels, 1).size == size


WHOLE = np.asarray(picture(size=(128, 96)))
HALF = WHOLE[::2, ::2]
TILED = {"tile": (16, 16)}


@pytest.mark.parametrize(
    ("frames", "pages"),
    [
        ([(WHOLE, {}), (HALF, {"subfiletype": 1}), (255 - WHOLE, {})], [0, 2]),
        ([(HALF, {"subfiletype": 1}), (WHOLE, {})], [1]),
        ([(WHOLE, {}), (WHOLE[..., 0] > 99, {"subfiletype": 4, "photometric": "mask"})], [0]),
        ([(WHOLE, TILED), (HALF[::2, ::2], {}), (HALF, TILED), (255 - WHOLE, TILED)], [0, 3]),
        ([(WHOLE, TILED), (HALF, TILED | {"subfiletype": 2})], [0, 1]),
        ([(WHOLE, {}), (HALF, {})], [0, 1]),
    ],
    ids=["thumbnail", "thumbnail first", "mask", "pyramid", "marked page", "smaller page"],
)
@pytest.mark.parametrize("is_big", [False, True])
def test_a_tiffs_thumbnails_masks_and_levels_are_no_pages(frames, pages, is_big):
    import tifffile

    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, bigtiff=is_big) as tiff:
        for pixels, options in frames:
            tiff.write(pixels, **options)
    reader = open_file(buffer.getvalue(), 10**8, is_document=True)
    assert reader.count_pages() == len(pages)
    for number, index in enumerate(pages, 1):
        assert np.array_equal(reader.read(number, None), frames[index][0])


@pytest.mark.parametrize(
    ("data", "pages"),
    [
        (PDF, [decode(PDF, 10**8, number) for number in (1, 2, 3)]),
        (b"\r\n" + PDF, [decode(PDF, 10**8, number) for number in (1, 2, 3)]),
        (document(PAGES, "TIFF"), PAGES),
        (encoded(PAGES[0]), PAGES[:1]),
    ],
    ids=["PDF", "padded PDF", "TIFF", "PNG"],
)
def test_a_file_part_is_an_image_for_each_page(server, data, pages):
    other = image(picture(9))
    expected = server.say(ask("A", *map(image, pages), "B", other))
    assert server.say(ask("A", file(data), "B", other)) == expected


def test_a_tiff_sent_as_an_image_gives_every_page(server):
    tiff = document(PAGES, "TIFF")
    assert server.say(ask("A", image(tiff), "B")) == server.say(ask("A", *map(image, PAGES), "B"))

    def count_tokens(*files):
        sources = [{"type": "base64", "data": base64.b64encode(data).decode()} for data in files]
        content = [{"type": "image", "source": source} for source in sources]
        body = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
        return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count_tokens(tiff) == count_tokens(*map(encoded, PAGES))


@pytest.mark.parametrize(
    ("part", "param", "cause"),
    [
        (file(locked(PDF)), "messages[0].content[0].file", "encrypted"),
        (file(PDF[:300]), "messages[0].content[0].file", "damaged"),
        (file(b"Dear all,"), "messages[0].content[0].file", "Send PDF, JPEG"),
        (
            {"type": "file", "file": {"file_id": "f"}},
            "messages[0].content[0].file.file_id",
            "file_data",
        ),
        (image(PDF), "messages[0].content[0].image_url", "file part"),
        (file(document(PAGES[:1] * 129)), "messages", "129 of them pages"),
        (image(document(PAGES[:1] * 129, "TIFF")), "messages", "129 of them pages"),
    ],
)
def test_what_cannot_be_read_is_named(server, part, param, cause):
    error = server.refusal(ask(part))
    assert error["param"] == param
    assert cause in error["message"]

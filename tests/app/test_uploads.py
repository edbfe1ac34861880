import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from PIL import Image

from harness.serving import cap_memory, memory_mib, saved, serving, translate


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_large_uploads_fit_under_a_cap_while_small_ones_pass_them(cat):
    large = saved(Image.new("RGB", (8000, 6000), "teal"), compress_level=1)  # 183 MiB decoded
    with serving(HOPMIX_MAX_SPOOLED_BYTES=30 << 20) as server, ThreadPoolExecutor(16) as pool:
        (api,) = server.children("hopmix.app api")
        cap_memory(api, memory_mib(api, "VmData") + 700)
        sent = [pool.submit(translate, server.http, large, crop="none", hops=1) for _ in range(16)]
        next(as_completed(sent))
        assert translate(server.http, cat)[-1]["event"] == "done"
        assert sum(future.done() for future in sent) < 12
        assert [future.result()[-1]["event"] for future in sent] == ["done"] * 16

        assert server.http.post("/translate", content=cat + bytes(31 << 20)).status_code == 429
        assert translate(server.http, cat + bytes(29 << 20))[-1]["event"] == "done"


def test_a_large_webp_is_read_apart_to_the_same_result_or_refusal(http):
    image = Image.new("RGB", (4800, 3600), "teal")
    webp = saved(image, "WEBP", lossless=True, method=0, quality=0)
    small = saved(image.resize((480, 360)))
    assert (
        translate(http, webp, hops=1, crop="none")[1]
        == translate(http, small, hops=1, crop="none")[1]
    )
    damaged = webp[:25] + bytes([0xFF] * (len(webp) - 25))
    assert "damaged" in http.post("/translate", content=damaged).json()["detail"]

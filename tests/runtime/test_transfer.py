"""Uploads are exact for any host layout and any size of the staging buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuforest._runtime import cuda_runtime, transfer

MATRIX = np.arange(203 * 14, dtype=np.float32).reshape(203, 14)
LAYOUTS = {
    "c_order": MATRIX,
    "fortran_order": np.asfortranarray(MATRIX),
    "strided": MATRIX[::-2, 1::3],
    "broadcast": np.broadcast_to(MATRIX[0], MATRIX.shape),
    "big_endian": MATRIX.astype(">f8"),
    "rows_wider_than_a_buffer": MATRIX.reshape(7, -1),
    "booleans": MATRIX % 3 == 0,
    "no_rows": MATRIX[:0],
    "no_columns": MATRIX[:, :0],
}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(transfer, "DIRECT_BYTES", 64)
    monkeypatch.setattr(transfer, "STAGING_BYTES", 1000)
    monkeypatch.setattr(transfer, "MIN_BYTES_PER_THREAD", 200)
    monkeypatch.setattr(transfer, "_idle_staging", {})


def assert_uploaded(device, host):
    assert device.flags.c_contiguous
    np.testing.assert_array_equal(device.get(), host.astype(host.dtype.name), strict=True)


@pytest.mark.parametrize(
    "host",
    [*LAYOUTS.values(), MATRIX.ravel(), MATRIX[:2, :3].T, MATRIX.reshape(7, 29, 14).T],
    ids=[*LAYOUTS, "vector", "small", "three_axes"],
)
def test_upload_of_any_layout_equals_host(cuda, host):
    assert_uploaded(transfer.upload(host), host)


def test_upload_is_unaffected_by_later_host_writes(cuda):
    host = MATRIX.copy()
    device = transfer.upload(host)
    host[:] = 0
    assert_uploaded(device, MATRIX)


@pytest.mark.parametrize("rows_per_chunk", [3, 50, 203])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_chunks_of_any_layout_equal_host(cuda, layout, rows_per_chunk):
    host, first_rows = LAYOUTS[layout], []
    for first_row, chunk in transfer.upload_row_chunks(host, rows_per_chunk):
        assert_uploaded(chunk, host[first_row : first_row + rows_per_chunk])
        first_rows.append(first_row)
    assert first_rows == list(range(0, len(host), rows_per_chunk))


def test_row_chunks_on_other_stream_remain_valid(cuda):
    with cuda.cuda.Stream(non_blocking=True):
        chunks = [chunk for _, chunk in transfer.upload_row_chunks(MATRIX, 10)]
        assert_uploaded(cuda.concatenate(chunks), MATRIX)


def test_upload_after_closed_chunk_iterator_equals_host(cuda):
    chunks = transfer.upload_row_chunks(MATRIX, 10)
    next(chunks)
    chunks.close()
    assert_uploaded(transfer.upload(-MATRIX), -MATRIX)


def test_uploads_from_several_threads_equal_host(cuda):
    def round_trip(offset):
        chunks = [chunk for _, chunk in transfer.upload_row_chunks(MATRIX + offset, 20)]
        return cuda.concatenate([*chunks, transfer.upload(MATRIX - offset)])

    with ThreadPoolExecutor(4) as pool:
        for offset, device in enumerate(pool.map(round_trip, range(12))):
            assert_uploaded(device, np.concatenate([MATRIX + offset, MATRIX - offset]))


def test_row_chunks_reuse_buffers_and_bound_memory(emulated, monkeypatch):
    transfer.upload(MATRIX).get()
    monkeypatch.delattr(cuda_runtime.import_cupyx(), "empty_pinned")
    emulated.counters.reset()
    for _, chunk in transfer.upload_row_chunks(MATRIX, 9):  # 504 bytes each
        chunk.get()
    assert emulated.counters.bytes_uploaded == MATRIX.nbytes
    assert emulated.counters.peak_bytes <= 3 * 512


def test_row_chunks_of_zero_rows_raise_value_error(cuda):
    with pytest.raises(ValueError, match="rows_per_chunk"):
        next(transfer.upload_row_chunks(MATRIX, 0))

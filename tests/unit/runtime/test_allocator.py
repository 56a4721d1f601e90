"""The allocator setting, with glibc mocked so that this process keeps its own."""

from unittest import mock

import pytest

from vea_dist.runtime.memory import M_MMAP_MAX, M_TRIM_THRESHOLD, disable_malloc_trim


@pytest.mark.parametrize(
    ("libc", "expected"), [("glibc", {M_TRIM_THRESHOLD, M_MMAP_MAX}), ("musl", set())]
)
def test_mallopt_is_called_only_with_glibc(libc, expected):
    with (
        mock.patch("platform.libc_ver", return_value=(libc, "")),
        mock.patch("ctypes.CDLL") as load,
    ):
        disable_malloc_trim()
    assert {call.args[0] for call in load.return_value.mallopt.call_args_list} == expected

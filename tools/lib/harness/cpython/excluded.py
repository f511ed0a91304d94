# SPDX-License-Identifier: MIT
"""The cases of CPython's tests that may differ under `privbox confine`."""

# What docs/domain.md says that a confined program cannot do, and patterns of the cases that do it.
CONFINED: dict[str, list[str]] = {
    "writable code, which libffi wants for a callback": [
        "ctypes.test.test_as_parameter.*.test_*callbacks*",
        "ctypes.test.test_as_parameter.*.test_shorts",
        "ctypes.test.test_callbacks.*",
        "ctypes.test.test_funcptr.*.test_basic",
        "ctypes.test.test_funcptr.*.test_first",
        "ctypes.test.test_funcptr.*.test_structures",
        "ctypes.test.test_functions.*.test_*callbacks*",
        "ctypes.test.test_functions.*.test_sf1651235",
        "ctypes.test.test_functions.*.test_shorts",
        "ctypes.test.test_libc.*.test_qsort",
        "ctypes.test.test_pickling.*.test_unpickable",
        "ctypes.test.test_pointers.*.test_callbacks_with_pointers",
        "ctypes.test.test_prototypes.ArrayTest.test",
        "ctypes.test.test_random_things.CallbackTracbackTestCase.*",
        "ctypes.test.test_refcounts.*",
        "ctypes.test.test_simplesubclasses.*.test_ignore_retval",
        "ctypes.test.test_simplesubclasses.*.test_int_callback",
    ],
    "shared code": [
        "test.test_mmap.*.test_access_parameter",
    ],
    "its own directory in /proc": [
        "test.test_signal.*.test_pidfd_send_signal",
        "test.test_subprocess.*.test_failed_child_execute_fd_leak",
        "test.test_subprocess.*.test_restore_signals",
    ],
    "files that it was not given: /, /dev/ptmx, /etc/group and /etc/passwd": [
        "test.test_os.ChownFileTests.test_chown_with_root",
        "test.test_os.FDInheritanceTests.test_openpty",
        "test.test_os.Pep383Tests.test_listdir",
        "test.test_subprocess.*.test_extra_groups",
        "test.test_subprocess.*.test_group",
    ],
    "doing without the log's descriptor": [
        "test.test_subprocess.*.test_pass_fds_redirected",
    ],
}

// SPDX-License-Identifier: MIT
// Private folders, and descriptors.
#include <sys/socket.h>
#include <sys/stat.h>

#include "support.hpp"

namespace {

using Files = DomainTest;
namespace fs = std::filesystem;

TEST_F(Files, AreOutOfReachByDefault) {
  const domain one = make();
  EXPECT_EQ(call_from(one, SYS_open, "/etc/passwd", O_RDONLY), -EACCES);
  EXPECT_EQ(call_from(one, SYS_access, "/", F_OK), -EACCES);
  EXPECT_EQ(call_from(one, SYS_write, 1, "", 0), -EBADF);
  EXPECT_EQ(call_from(one, SYS_socket, AF_INET, SOCK_STREAM, 0), -EACCES);
  const domain trusted = make({.parent_files = true, .network = true, .standard_streams = true});
  EXPECT_GE(call_from(trusted, SYS_open, "/etc/passwd", O_RDONLY), 0);
  EXPECT_EQ(call_from(trusted, SYS_write, 1, "", 0), 0);
  EXPECT_EQ(call_from(trusted, SYS_close, 1), -EBADF);
  EXPECT_GE(call_from(trusted, SYS_socket, AF_INET, SOCK_STREAM, 0), 0);
  constexpr int kUdpLite = 136;
  EXPECT_EQ(call_from(trusted, SYS_socket, AF_INET, SOCK_DGRAM, kUdpLite), -EACCES);
}

TEST_F(Files, InAFolderWorkAsUsual) {
  const Folder folder;
  const domain one = make({.folder = folder.path()});
  auto* status = one.allocate<struct stat>();
  EXPECT_EQ(call_from(one, SYS_mkdir, "/a/", 0700), 0);
  const long file = call_from(one, SYS_creat, "a/file", 0600);
  EXPECT_EQ(call_from(one, SYS_write, file, "text", 4), 4);
  EXPECT_EQ(call_from(one, SYS_rename, "/a/file", "/b"), 0);
  EXPECT_EQ(call_from(one, SYS_symlink, "/b", "/a/link"), 0);
  EXPECT_EQ(call_from(one, SYS_stat, "/a/link", status), 0);
  EXPECT_EQ(status->st_size, 4);
  EXPECT_EQ(call_from(one, SYS_lstat, "/a/link", status), 0);
  EXPECT_TRUE(S_ISLNK(status->st_mode));
  EXPECT_EQ(call_from(one, SYS_newfstatat, file, "", status, AT_EMPTY_PATH), 0);
  const long directory = call_from(one, SYS_open, "/a", O_RDONLY);
  EXPECT_EQ(call_from(one, SYS_unlinkat, directory, "link", 0), 0);
  EXPECT_EQ(read_file(folder / "b"), "text");
  EXPECT_GE(call_from(one, SYS_open, "/b", O_WRONLY | O_TRUNC), 0);
  EXPECT_EQ(read_file(folder / "b"), "");
}

TEST_F(Files, OutsideAFolderStayOutside) {
  const Folder outer;
  fs::create_directory(outer / "inner");
  write_file(outer / "secret", "text");
  fs::create_symlink(outer / "secret", outer / "inner/absolute");
  fs::create_symlink("..", outer / "inner/up");
  const domain one = make({.folder = (outer / "inner").c_str()});
  auto* status = one.allocate<struct stat>();
  for (const char* path : {"../secret", "/../secret", "absolute", "up/secret"}) {
    EXPECT_EQ(call_from(one, SYS_open, path, O_RDONLY), -ENOENT) << path;
    EXPECT_EQ(call_from(one, SYS_chmod, path, 0), -ENOENT) << path;
  }
  EXPECT_EQ(call_from(one, SYS_unlink, "up/secret"), -ENOENT);
  EXPECT_EQ(call_from(one, SYS_link, "up/secret", "mine"), -ENOENT);
  const long root = call_from(one, SYS_open, "/", O_RDONLY);
  EXPECT_EQ(call_from(one, SYS_openat, root, "../secret", O_RDONLY), -EACCES);
  EXPECT_EQ(call_from(one, SYS_newfstatat, root, "..", status, AT_SYMLINK_NOFOLLOW), -EACCES);
  EXPECT_EQ(read_file(outer / "secret"), "text");
}

TEST_F(Files, OfAChildLieInItsParentsFolder) {
  const Folder folder;
  fs::create_directory(folder / "tmp");
  const auto nest = [] { return call_from(make({.folder = "/tmp"}), SYS_mkdir, "/made", 0700); };
  EXPECT_EQ(*make({.folder = folder.path()}).call(nest), 0);
  EXPECT_TRUE(fs::exists(folder / "tmp/made"));
}

TEST_F(Files, DescriptorsBelongToOneDomain) {
  int ends[2];
  ASSERT_EQ(pipe2(ends, O_NONBLOCK), 0);
  {
    const domain one = make();
    const domain two = make();
    const int given = *one.share(ends[1]);
    EXPECT_EQ(call_from(one, SYS_write, given, "x", 1), 1);
    EXPECT_EQ(call_from(two, SYS_write, given, "x", 1), -EBADF);
    EXPECT_EQ(call_from(one, SYS_write, ends[1], "x", 1), -EBADF);
    EXPECT_EQ(call_from(one, SYS_close, ends[0]), -EBADF);
    EXPECT_EQ(call_from(one, SYS_dup2, given, ends[0]), -EBADF);
    EXPECT_EQ(call_from(one, SYS_mmap, 0, 4096, PROT_READ, MAP_PRIVATE, ends[0], 0), -EBADF);
    const long copy = call_from(one, SYS_dup, given);
    EXPECT_EQ(call_from(one, SYS_close, given), 0);
    EXPECT_EQ(call_from(one, SYS_write, given, "x", 1), -EBADF);
    EXPECT_EQ(call_from(one, SYS_write, copy, "y", 1), 1);
    EXPECT_FALSE(one.share(-1));
  }
  close(ends[1]);
  char text[4];
  EXPECT_EQ(read(ends[0], text, 4), 2);
  EXPECT_EQ(read(ends[0], text, 4), 0) << "the domain's duplicate is still open";
  close(ends[0]);
}

}  // namespace

// SPDX-License-Identifier: MIT
// What the watched calls tell `privbox profile`.
#pragma once

namespace privbox::preload {

// Set before the program starts a thread.
constinit inline bool is_sampling = false;

// Returns how many calls are to pass before the next sample.
unsigned take_sample(const char* wrapper, long first_argument);

// Takes the result of each epoll wait.
void count_wait(int ready);

}  // namespace privbox::preload

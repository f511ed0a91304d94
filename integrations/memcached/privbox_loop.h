/* SPDX-License-Identifier: MIT */
/* The event loop of memcached's worker threads: batched, and in a box. Include it after event.h. */
#ifndef PRIVBOX_LOOP_H
#define PRIVBOX_LOOP_H

#include <privbox/batch.h>

/* Translates the loop, or says why not and exits. Call it before the workers start. */
void privbox_loop_load(void);

/* Each worker calls it before it drops its privileges. */
void privbox_loop_start(void);

/* Adds the calls that batching makes to a libseccomp filter. Returns 0 if that worked. */
int privbox_loop_allow(void* filter);

/* Takes the place of event_base_loop(base, 0), for a base whose one event so far is `notify`. */
void privbox_loop_run(struct event_base* base, struct event* notify);

/* An event of any other base stays libevent's. */
int privbox_loop_add(struct event* event, const struct timeval* timeout);
int privbox_loop_del(struct event* event);
int privbox_loop_exit(struct event_base* base, const struct timeval* timeout);

#define event_add(event, timeout) privbox_loop_add(event, timeout)
#define event_del(event) privbox_loop_del(event)
#define event_base_loopexit(base, timeout) privbox_loop_exit(base, timeout)

#endif

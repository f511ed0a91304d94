/* SPDX-License-Identifier: MIT */
/* The event loop of memcached's worker threads: batched, and in a box. Include it after event.h. */
#ifndef PRIVBOX_LOOP_H
#define PRIVBOX_LOOP_H

#include <privbox/batch.h>

/* Translates the loop, or says why not and exits. Call it before the workers start. */
void privbox_loop_load(void);

/* Each worker calls it before it drops its privileges. */
void privbox_loop_start(void);

/* Each adds the calls that Privbox makes in that thread to a libseccomp filter, and returns 0. */
int privbox_loop_allow_main(void* filter);
int privbox_loop_allow_worker(void* filter);

/*
 * Runs a worker's base until it is told to exit. The base's only events so far are `notify` and
 * `io_notify`. After each turn it calls `finish_turn` with the argument of notify's callback.
 * A memcached that has no `io_notify` or `finish_turn` gives NULL.
 */
void privbox_loop_run(struct event* notify, struct event* io_notify, void (*finish_turn)(void*));

/* An event of any other base stays libevent's. */
int privbox_loop_add(struct event* event, const struct timeval* timeout);
int privbox_loop_del(struct event* event);
void privbox_loop_activate(struct event* event, int which, short calls);
int privbox_loop_exit(struct event_base* base, const struct timeval* timeout);

#define event_add(event, timeout) privbox_loop_add(event, timeout)
#define event_del(event) privbox_loop_del(event)
#define event_active(event, which, calls) privbox_loop_activate(event, which, calls)
#define event_base_loopexit(base, timeout) privbox_loop_exit(base, timeout)

#endif

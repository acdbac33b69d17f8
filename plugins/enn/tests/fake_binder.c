/* Stands in for Android's libbinder_ndk.so in a process that a shell started: it has no thread pool. */
#include <stdbool.h>

bool thread_pool_started;

void ABinderProcess_startThreadPool(void) { thread_pool_started = true; }

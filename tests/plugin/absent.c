/* A library that the loader cannot find, and that is no plugin. */
__attribute__((visibility("default"))) int absent_function(void) { return 0; }

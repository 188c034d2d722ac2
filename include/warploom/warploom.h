/* The C API. It needs C99. */
#ifndef WARPLOOM_H
#define WARPLOOM_H

#include "warploom/c/attention.h"
#include "warploom/c/conv.h"
#include "warploom/c/graph.h"
#include "warploom/c/operations.h"

#endif

#pragma once

#include "warploom/array.hpp"
#include "warploom/attention.hpp"
#include "warploom/dtype.hpp"
#include "warploom/error.hpp"
#include "warploom/expr.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"
#include "warploom/system.hpp"
#include "warploom/tensor.hpp"
#include "warploom/timing.hpp"

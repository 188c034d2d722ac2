// How Python spells quantisations and the formats of factors.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "warploom/quantize.hpp"

namespace warploom::python {

using QuantizationFields = std::tuple<std::string, std::optional<std::string>, std::optional<bool>, float, bool, bool,
                                      std::optional<std::string>, int>;
using FormatFields = std::variant<std::tuple<std::optional<std::string>, int, int, bool>, QuantizationFields>;

Quantization quantization_from(const char* operation, const QuantizationFields& fields);
FactorFormat format_from(const char* operation, const FormatFields& fields);

}  // namespace warploom::python

#include "formats.hpp"

#include "call.hpp"

namespace warploom::python {

Quantization quantization_from(const char* operation, const QuantizationFields& fields) {
  const auto& [format, granularity, power_of_two, min_amax, tiled, round_up, four_over_six, largest_scale] = fields;
  return {static_cast<QuantizedFormat>(
              place_among(operation, "format", format, {"e4m3", "e5m2", "int8", "mxfp8", "mxfp8_e5m2", "nvfp4"})),
          static_cast<Granularity>(granularity ? 1 + place_among(operation, "granularity", *granularity,
                                                                 {"tensor", "row", "block", "square"})
                                               : 0),
          power_of_two,
          min_amax,
          tiled,
          round_up,
          static_cast<FourOverSix>(
              four_over_six ? 1 + place_among(operation, "four_over_six", *four_over_six, {"mae", "mse"}) : 0),
          largest_scale};
}

FactorFormat format_from(const char* operation, const FormatFields& fields) {
  if (fields.index() == 1) return factor_format(quantization_from(operation, std::get<1>(fields)));
  const auto& [packing, rows, columns, tiled] = std::get<0>(fields);
  return {
      static_cast<Packing>(packing ? 1 + place_among(operation, "packing", *packing, {"uint4", "int4", "e2m1"}) : 0),
      rows, columns, tiled};
}

}  // namespace warploom::python

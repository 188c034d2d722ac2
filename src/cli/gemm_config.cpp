#include "cli/gemm_config.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>

#include "core/fail.hpp"

namespace warploom::cli {
namespace {

/// Where the fields of a row are, after the five that describe the model and "###".
constexpr std::size_t kType = 4, kBatch = 6, kSparseFields = 12, kDenseFields = 19;

ProductShape shape_from(const std::vector<std::string>& fields, const std::string& name) {
  if (fields.size() < kSparseFields || fields[kBatch - 1] != "###" ||
      (fields.size() > kSparseFields && fields.size() < kDenseFields))
    reject("it has {} fields; expected five numbers, ###, and then 6 or at least 13 more", fields.size());
  const auto number = [&](std::size_t place, const char* what, std::int64_t least, std::int64_t most) {
    std::int64_t value = 0;
    const std::string& text = fields[place];
    const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
    if (parsed.ec != std::errc{} || parsed.ptr != text.data() + text.size() || value < least || value > most)
      reject("{} is '{:.40}'; expected {} to {}", what, text, least, most);
    return value;
  };
  const auto size = [&](std::size_t place, const char* what) { return number(kBatch + place, what, 1, kLargestSize); };
  const std::string& dtype = product_types()[number(kType, "dataType", 0, 4)];
  const bool sparse = fields.size() == kSparseFields, rows_first = dtype == "int8";
  const std::int64_t first = size(1, rows_first || sparse ? "m" : "n"),
                     second = size(2, rows_first || sparse ? "n" : "m");
  return {name,
          rows_first ? first : second,
          rows_first ? second : first,
          size(3, "k"),
          size(0, "batchCount"),
          dtype,
          false,
          false,
          sparse};
}

}  // namespace

std::vector<ProductShape> read_gemm_config(const std::filesystem::path& path) {
  std::string text = read_text_file(path);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::vector<ProductShape> shapes;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    // Files that were joined have several headers.
    if (fields.empty() || fields[0].starts_with("batch") || fields[0].starts_with('#')) continue;
    try {
      shapes.push_back(shape_from(fields, fmt::format("line {}", number)));
    } catch (const Error& error) {
      reject("{}, line {}: {}", path.string(), number, error.what());
    }
  }
  if (shapes.empty()) reject("{} has no rows", path.string());
  return shapes;
}

int write_gemm_config(const std::filesystem::path& path, const std::vector<TunedShape>& tuned) {
  std::string text =
      "batch_size, seq_len, head_num, size_per_head dataType ### batchCount, n, m, k, algoId, customOption, tile, "
      "numSplitsK, swizzle, "
      "reductionScheme, workspaceSize, stages, exec_time\n";
  int rows = 0;
  for (const auto& [shape, survey] : tuned) {
    const auto best = std::ranges::find_if(survey.candidates, [](const Candidate& own) {
      return own.plan.starts_with("cublaslt") && own.rejection.empty();
    });
    if (best == survey.candidates.end() || shape.batch != 1 || shape.dtype == "int8") continue;
    const Config& own = best->details;
    // FasterTransformer looks a row up by its type and sizes, and ignores the first four fields.
    text += fmt::format("1 {} 1 1 {} ### 1 {} {} {} {} {} {} {} {} {} {} {} {:.6f}\n", shape.rows,
                        std::ranges::find(product_types(), shape.dtype) - product_types().begin(), shape.columns,
                        shape.rows, shape.depth, own.at("id"), own.at("custom"), own.at("tile"), own.at("splits"),
                        own.at("swizzle"), own.at("reduction"), own.at("workspace"), own.at("stages"),
                        best->microseconds / 1e3);
    ++rows;
  }
  if (rows == 0) reject("{} was not written: cuBLASLt took none of the products", path.string());
  if (!(std::ofstream(path) << text << std::flush)) reject("{} cannot be written", path.string());
  return rows;
}

}  // namespace warploom::cli

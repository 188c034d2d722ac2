#include "cli/tune.hpp"

#include <CLI/CLI.hpp>
#include <cmath>

#include "cli/gemm_config.hpp"
#include "cli/report.hpp"
#include "cli/trial_product.hpp"
#include "core/fail.hpp"

namespace warploom::cli {
namespace {

std::string sizes_text(const ProductShape& shape) {
  return fmt::format("{}{} x {} x {} {}{}", shape.batch > 1 ? fmt::format("{} of ", shape.batch) : "", shape.rows,
                     shape.columns, shape.depth, shape.dtype, shape.sparse ? " 2:4" : "");
}

Report report_of(const ProductShape& shape) {
  return {{"name", shape.name},     {"rows", shape.rows},   {"columns", shape.columns},
          {"depth", shape.depth},   {"batch", shape.batch}, {"dtype", shape.dtype},
          {"sparse", shape.sparse}, {"gated", shape.gated}, {"experts", shape.experts}};
}

void print_shapes(const std::vector<ProductShape>& shapes, bool as_json) {
  Report all = Report::array();
  for (const ProductShape& shape : shapes) {
    all.push_back(report_of(shape));
    if (!as_json) fmt::print("{:40} {}\n", sizes_text(shape), shape.name);
  }
  if (as_json) print(all, true);
}

void print_results(const std::vector<TunedShape>& tuned, bool as_json) {
  Report all = Report::array();
  double log_gain = 0;
  if (!as_json)
    fmt::print("{:40} {:28} {:>10} {:>10} {:>6}  {}\n", "rows x columns x depth", "product", "before, us", "after, us",
               "gain", "engine");
  for (const auto& [shape, survey] : tuned) {
    const Candidate& best = survey.candidates[0];
    const double before = survey.untuned.microseconds;
    log_gain += std::log(std::max(before / best.microseconds, 1.0));
    all.push_back(report_of(shape));
    all.back().update({{"before_us", before},
                       {"after_us", best.microseconds},
                       {"plan", best.plan},
                       {"from_store", survey.from_store}});
    if (!as_json) {
      fmt::print("{:40} {:28.28} {:10.1f} {:10.1f} {:5.2f}x  {}\n", sizes_text(shape), shape.name, before,
                 best.microseconds, before / best.microseconds, PlanOptions::parse(best.plan).engine);
    }
  }
  if (as_json) return print({{"store", tuning_store()}, {"products", all}}, true);
  fmt::print("The gain is {:.2f}x by geometric mean. The results are in {}\n",
             std::exp(log_gain / static_cast<double>(tuned.size())), tuning_store());
}

}  // namespace

TuneCommand::TuneCommand(CLI::App& command) {
  const CLI::Range positive(std::int64_t{1}, kLargestSize, "POSITIVE");
  const auto size = [&](const char* name, auto& value, const char* help) {
    return command.add_option(name, value, help)->check(positive);
  };
  CLI::Option* config = command.add_option("config", config_, "A Hugging Face config.json, or its folder");
  command.add_option("--model", model_.kind, "The kind of model, with the sizes below in place of a config")
      ->check(CLI::IsMember(model_kinds()));
  command.add_option("--read", lists_,
                     "Take the shapes from a gemm_config.in, igemm_config.in, spgemm_config.in or spigemm_config.in");
  size("-b,--batch", workload_.batches, "Batch sizes, as in 1,8 [1]")->delimiter(',')->allow_extra_args(false);
  size("-s,--length", workload_.lengths, "Sequence lengths")->delimiter(',')->allow_extra_args(false);
  size("--rows", workload_.rows, "Token counts, for llama and moe [1 to 8192, unless there is a length]")
      ->delimiter(',')
      ->allow_extra_args(false);
  size("--beam", workload_.beam, "Beam width [1]");
  size("-t,--tensor-parallel", workload_.tensor_parallel, "Ranks that share each layer [1]");
  command.add_flag("--sparse", workload_.sparse, "Weights are 2:4 sparse");
  command.add_option("--dtype", dtype_, "[the config's, or bfloat16]")->check(CLI::IsMember(product_types()));
  command.add_flag("--weights-transposed", weights_transposed_, "Weights lie as [in, out], not as in torch.nn.Linear");
  size("--memory-length", model_.memory_length, "decoder: positions that cross-attention reads");

  Stack &layers = model_.layers, &decoder = model_.decoder;
  for (const auto& [name, value, help] : std::initializer_list<std::tuple<const char*, std::int64_t*, const char*>>{
           {"--heads", &layers.heads, ""},
           {"--kv-heads", &layers.kv_heads, "[heads]"},
           {"--head-size", &layers.head_size, "[hidden / heads]"},
           {"--hidden", &layers.hidden, "[heads x head size]"},
           {"--ffn", &layers.ffn, "[4 x hidden]"},
           {"--vocabulary", &model_.vocabulary, ""},
           {"--memory-hidden", &model_.memory_hidden, "decoder [hidden]"},
           {"--decoder-heads", &decoder.heads, "t5 [the encoder's]"},
           {"--decoder-head-size", &decoder.head_size, "t5"},
           {"--decoder-hidden", &decoder.hidden, "t5"},
           {"--decoder-ffn", &decoder.ffn, "t5"},
           {"--image-size", &model_.image_size, "swin"},
           {"--window", &model_.window, "swin"},
           {"--experts", &model_.experts, "moe"},
           {"--top-k", &model_.top_k, "moe"},
           {"--expert-ffn", &model_.expert_ffn, "moe"}})
    size(name, *value, help)->excludes(config)->group("Sizes of a --model");

  command.add_flag("--list", only_list_, "Only print the shapes. This needs no GPU");
  command.add_flag("--again", again_, "Also tune what the store has");
  command.add_option("--engine", engine_, "Try only this engine, with any knobs fixed as in hopper:rows=128");
  command.add_option("--store", store_, "The tuning store [WARPLOOM_TUNING_STORE, or one beside the cached kernels]");
  command.add_option("--write-gemm-config", gemm_config_,
                     "Write cuBLASLt's winners for FasterTransformer. Implies --weights-transposed");
  command.add_option("--gpu", gpu_, "Which GPU [0]")->check(CLI::Range(0, 1023));
}

std::vector<ProductShape> TuneCommand::shapes() const {
  std::vector<ProductShape> all;
  if (!config_.empty() || !model_.kind.empty()) {
    Model model = config_.empty() ? model_ : read_model_config(config_);
    if (!model_.kind.empty()) model.kind = model_.kind;
    if (!dtype_.empty()) model.dtype = dtype_;
    model.memory_length = model_.memory_length;
    all = shapes_of(model, workload_);
  }
  for (const std::string& list : lists_) std::ranges::copy(read_gemm_config(list), std::back_inserter(all));
  if (all.empty()) reject("tune: give a config.json, a --model or a file to --read");
  for (ProductShape& shape : all) {
    const bool is_floating = shape.dtype.find("float") != std::string::npos;
    shape.weight_transposed |= shape.batch == 1 && (weights_transposed_ || (!gemm_config_.empty() && is_floating));
    if (shape.sparse && (shape.columns % 32 != 0 || shape.depth % 32 != 0 ||
                         (!shape.dtype.ends_with("float16") && shape.dtype != "int8")))
      reject("tune: {} is {}; 2:4 sparsity needs a 16-bit type or int8, and sizes that are multiples of 32", shape.name,
             sizes_text(shape));
  }
  return distinct(all);
}

void TuneCommand::run(bool as_json) const {
  const std::vector<ProductShape> all = shapes();
  if (only_list_) return print_shapes(all, as_json);
  if (!store_.empty()) use_tuning_store(store_);
  const TuneOptions options{.limits = PlanOptions::parse(engine_), .again = again_};
  std::vector<TunedShape> tuned;
  for (int number = 0; const ProductShape& shape : all) {
    ++number;
    if (options.limits.engine == "cublaslt" &&
        (shape.gated || shape.experts > 0 || shape.sparse || shape.dtype == "int4"))
      continue;
    fmt::print(stderr, "[{}/{}] {}: {}\n", number, all.size(), shape.name, sizes_text(shape));
    const std::vector<Survey> surveys = tune(trial_product(shape, gpu(gpu_)), options);
    const auto own =
        std::ranges::find_if(surveys, [](const Survey& survey) { return !survey.operation.starts_with("graph"); });
    if (own == surveys.end()) reject("tune: {} has no engine '{}'", shape.name, options.limits.engine);
    tuned.push_back({shape, *own});
  }
  print_results(tuned, as_json);
  if (!gemm_config_.empty())
    fmt::print(stderr, "Wrote {} rows to {}\n", write_gemm_config(gemm_config_, tuned), gemm_config_);
}

}  // namespace warploom::cli

#include "cli/commands.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/bench_attention.hpp"
#include "cli/kernels.hpp"
#include "cli/tune.hpp"
#include "warploom/system.hpp"

namespace warploom::cli {
namespace {

void add_attention_options(CLI::App& command, AttentionCase& spec) {
  const CLI::Range positive(1, std::numeric_limits<int>::max(), "POSITIVE");
  command.add_option("-b,--batch", spec.batch, "Sequences")->check(positive)->capture_default_str();
  command.add_option("-s,--length", spec.length, "Queries in a sequence")->check(positive)->capture_default_str();
  command.add_option("--kv-length", spec.kv_length, "Keys in a sequence [length]")->check(positive);
  command.add_option("--heads", spec.heads, "Query heads")->check(positive)->capture_default_str();
  command.add_option("--kv-heads", spec.kv_heads, "Key and value heads [heads]")->check(positive);
  command.add_option("-d,--head-size", spec.head_size, "Channels of q and k")->check(positive)->capture_default_str();
  command.add_option("--value-size", spec.value_size, "Channels of v [head size]")->check(positive);
  command.add_option("--dtype", spec.dtype)
      ->check(CLI::IsMember({"bfloat16", "float16", "float32"}))
      ->capture_default_str();
  command.add_flag("--causal", spec.causal, "Hide the keys after the diagonal");
  command.add_option("--window-left", spec.window_left, "Keys kept before the diagonal");
  command.add_option("--window-right", spec.window_right, "Keys kept after the diagonal");
  command.add_option("--softcap", spec.softcap, "Soft cap on the scores");
  command.add_flag("--alibi", spec.alibi, "Add ALiBi");
  command.add_option("--engine", spec.engine, "An engine and its knobs, as in hopper:block_keys=96");
  auto* gpu =
      command.add_option("--gpu", spec.gpu, "Which GPU [0, or the CPU if there is none]")->check(CLI::Range(0, 1023));
  command.add_flag("--cpu", spec.cpu, "Run the CPU reference")->excludes(gpu);
  command.add_option("--seed", spec.seed, "Seed of the random inputs")->capture_default_str();
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  CLI::App app("Transformer kernels for NVIDIA GPUs.", "warploom");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(1);
  CLI::App* info = app.add_subcommand("info", "Show the driver, NVRTC, the GPUs and the kernel cache");
  CLI::App* bench = app.add_subcommand("bench", "Check and time one operation")->require_subcommand(1);
  CLI::App* attention = bench->add_subcommand("attention", "Attention forward, on random inputs");
  AttentionCase attention_case;
  add_attention_options(*attention, attention_case);
  CLI::App* tuning =
      app.add_subcommand("tune", "Find the fastest plan for each of a model's products. An interrupted run resumes");
  TuneCommand tune(*tuning);
  CLI::App* compiling = app.add_subcommand(
      "compile", "Build a bundle of the kernels that graphs, models or recorded runs need. This needs no GPU");
  CompileCommand compile(*compiling);
  CLI::App* caching = app.add_subcommand("cache", "Count the cached kernels of each kind, or prune them");
  CacheCommand cache(*caching);
  bool as_json = false;
  for (CLI::App* command : {info, attention, tuning, compiling, caching})
    command->add_flag("--json", as_json, "Print JSON instead of a table");

  try {
    std::vector<std::string> reversed(arguments.rbegin(), arguments.rend());
    app.parse(reversed);
    if (tuning->parsed()) {
      tune.run(as_json);
      return std::fflush(stdout);
    }
    const Report report = info->parsed()        ? system_report()
                          : compiling->parsed() ? compile.run()
                          : caching->parsed()   ? cache.run()
                                                : bench_attention(attention_case);
    print(report, as_json);
    return report.value("correct", true) ? 0 : 1;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    fmt::print(stderr, "warploom: {}\n", error.what());
    return 2;
  }
}

}  // namespace warploom::cli

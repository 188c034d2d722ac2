// Graphs, plans and bundles as bytes. A saved graph has one part, its text. A graph's plan adds its options and a
// bundle; any other plan has just those two.
#include "expr/option_fields.hpp"
#include "ops/matmul/engines.hpp"
#include "plan/built_plan.hpp"
#include "runtime/bundle.hpp"
#include "runtime/files.hpp"
#include "runtime/hash.hpp"
#include "runtime/record.hpp"
#include "runtime/sealed.hpp"
#include "saving/graph_text.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGraph = "graph", kPlan = "plan", kSubject = "what is to be loaded";

std::vector<std::string_view> parts_of(std::string_view kind, std::string_view bytes,
                                       std::initializer_list<std::size_t> counts) {
  std::vector<std::string_view> parts = unseal_as(kind, bytes, kSubject);
  if (std::ranges::count(counts, parts.size()) == 0) reject("{} is damaged", kSubject);
  return parts;
}

std::vector<KernelRequest> kernels_for(const std::function<void()>& calls) {
  std::vector<KernelRequest> requests = rehearsed_kernels(calls);
  // A target has no cuBLASLt, but the machine that loads these may.
  const KernelSource helper = matmul_ops::cublaslt_helper();
  for (std::size_t i = 0, count = requests.size(); i < count; ++i) {
    if (requests[i].stem.starts_with("matmul"))
      requests.push_back({helper.name(), helper.text(), requests[i].architecture});
  }
  return requests;
}

std::string bundle_part(const std::vector<KernelRequest>& requests) {
  return requests.empty() ? "" : make_bundle(requests).bytes;
}

void add_bundle_part(std::string_view bytes) {
  if (!bytes.empty()) add_bundle(bytes, kSubject);
}

Config knobs_from(OptionReader& reader) { return PlanOptions::parse(reader.required<std::string>("plan")).config; }

}  // namespace

std::string Graph::save() const { return seal_as(kGraph, std::array<std::string_view, 1>{graph_text(*this)}); }
Graph Graph::load(std::string_view bytes) { return graph_from_text(parts_of(kGraph, bytes, {1, 3})[0]); }
std::string Graph::key() const { return hash_hex(graph_text(*this, true)); }

std::string GraphPlan::save(const std::optional<std::vector<Device>>& targets, std::int64_t largest) const {
  const std::string text = graph_text(graph());
  std::vector<Device> chosen = targets.value_or(std::vector<Device>{});
  if (!targets && options().target != 0) chosen.push_back(target_gpu(typical_gpu(options().target)));
  for (int index = 0; !targets && options().target == 0 && index < gpu_count(); ++index)
    chosen.push_back(target_gpu(gpu_info(gpu(index))));
  const std::string bundle = bundle_part(kernels_for([&] {
    for (const Device target : chosen) rehearse(target, largest);
  }));
  Options fields{{"plan", plan_text("fused", options().config)}};
  write_options(fields, "", options());
  return seal_as(kGraph, std::array<std::string_view, 3>{text, options_text(fields), bundle});
}

GraphPlan GraphPlan::load(std::string_view bytes) {
  const std::vector<std::string_view> parts = parts_of(kGraph, bytes, {1, 3});
  GraphOptions options;
  if (parts.size() == 3) {
    const Options fields = options_from_text(parts[1]);
    OptionReader reader("the saved plan", fields);
    options = reader.read("", GraphOptions{.config = knobs_from(reader)});
    reader.finish();
  }
  // Its kernels are found as calls need them.
  options.lazy = true;
  GraphPlan plan = graph_from_text(parts[0]).compile(options);
  if (parts.size() == 3) add_bundle_part(parts[2]);
  return plan;
}

std::string Plan::save() const {
  const PlanOptions& limits = built_->options_;
  const Options fields{{"plan", to_string()},
                       {"max_shared_bytes", std::int64_t{limits.max_shared_bytes}},
                       {"max_multiprocessors", std::int64_t{limits.max_multiprocessors}}};
  return seal_as(kPlan, std::array<std::string_view, 2>{options_text(fields), bundle_part(built_->requests())});
}

PlanOptions PlanOptions::load(std::string_view bytes) {
  const std::vector<std::string_view> parts = parts_of(kPlan, bytes, {2});
  const Options fields = options_from_text(parts[0]);
  OptionReader reader("the saved plan", fields);
  PlanOptions options = parse(reader.required<std::string>("plan"));
  options.max_shared_bytes = reader.required<int>("max_shared_bytes");
  options.max_multiprocessors = reader.required<int>("max_multiprocessors");
  reader.finish();
  add_bundle_part(parts[1]);
  return options;
}

BundleInfo compile_bundle(const fs::path& bundle, std::span<const fs::path> records,
                          const std::function<void()>& calls) {
  std::vector<KernelRequest> requests = calls ? kernels_for(calls) : std::vector<KernelRequest>{};
  for (const fs::path& record : records) {
    std::error_code ignored;
    if (fs::equivalent(record, bundle, ignored)) reject("the bundle would overwrite the record {}", record.string());
    std::ranges::move(read_record(record), std::back_inserter(requests));
  }
  if (requests.empty())
    reject("there are no kernels to bundle; make calls on a target, or run on a GPU with WARPLOOM_RECORD set");
  const Bundle made = make_bundle(requests);
  if (!publish_file(bundle, made.bytes)) reject("{} cannot be written", bundle.string());
  // A server seldom runs as the user who built it.
  fs::permissions(bundle, fs::perms::group_read | fs::perms::others_read, fs::perm_options::add);
  return made.info;
}

}  // namespace warploom

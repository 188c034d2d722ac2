// Reads the tensors of a folder's safetensors files.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <warploom/warploom.hpp>

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder) {
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      if (file.path().extension() == ".safetensors") read_header(file.path());
    }
  }

  bool has(const std::string& name) const { return entries_.contains(name); }

  /// The named tensors, one after another along their first axis.
  warploom::Array load(const std::vector<std::string>& names, warploom::Device device) const {
    warploom::Dims shape = entry(names[0]).like.shape();
    for (std::size_t i = 1; i < names.size(); ++i) shape[0] += entry(names[i]).like.size(0);
    const warploom::Array whole(entry(names[0]).like.dtype(), shape);
    std::int64_t row = 0;
    for (const std::string& name : names) {
      const auto& [path, start, like] = entry(name);
      const warploom::Tensor part = whole.slice(0, row, row + like.size(0));
      if (part.shape() != like.shape() || part.dtype() != like.dtype())
        throw std::runtime_error(name + " does not fit beside " + names[0]);
      std::ifstream file(path, std::ios::binary);
      if (!file.seekg(start).read(static_cast<char*>(part.data()), part.element_count() * size_of(part.dtype())))
        throw std::runtime_error(path.string() + " ends within " + name);
      row += like.size(0);
    }
    return device.is_gpu() ? whole.to(device) : whole;
  }

 private:
  struct Entry {
    std::filesystem::path path;
    std::int64_t start;
    warploom::Tensor like;
  };

  const Entry& entry(const std::string& name) const {
    if (!has(name)) throw std::runtime_error("the checkpoint has no " + name + " in BF16, F16 or F32");
    return entries_.at(name);
  }

  /// A file starts with the length of a JSON header, which says where each tensor lies after it.
  void read_header(const std::filesystem::path& path) {
    std::ifstream file(path, std::ios::binary);
    std::uint64_t length = 0;
    if (!file.read(reinterpret_cast<char*>(&length), sizeof length) || length > file_size(path) - sizeof length)
      throw std::runtime_error(path.string() + " is cut short, or is not a safetensors file");
    std::string text(length, '\0');
    file.read(text.data(), std::ssize(text));
    const std::map<std::string, warploom::DType> types{
        {"BF16", warploom::bf16}, {"F16", warploom::f16}, {"F32", warploom::f32}};
    const auto header = nlohmann::json::parse(text);
    for (const auto& [name, fields] : header.items()) {
      const auto type = types.find(fields.value("dtype", ""));
      if (type == types.end()) continue;
      const warploom::Dims shape(fields.at("shape").get<std::vector<std::int64_t>>());
      const auto start =
          static_cast<std::int64_t>(sizeof length + length) + fields.at("data_offsets").at(0).get<std::int64_t>();
      entries_.emplace(name, Entry{path, start, {nullptr, type->second, shape}});
    }
  }

  std::map<std::string, Entry> entries_;
};

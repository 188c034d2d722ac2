// How attention is cut into tiles, and the order in which they run.
#pragma once

#include "device/base.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

/// One tile: a block of query rows of one head, against the key blocks that those rows can see.
struct alignas(16) Work {
  Sequence sequence;
  int head;
  int first_channel;               ///< Of V and the output, when they are too wide for one pass.
  int first_row;                   ///< Within the sequence.
  int last_key_block, key_blocks;  ///< Visited from the last down. Forward, every tile has at least one.
};

/// No row of the tile sees an earlier key, whose page may be gone.
template <class Config>
WL_DEVICE int first_wanted_key(const ForwardArguments& args, const Work& work) {
  return Config::kHasLeftWindow ? visible_keys(args, work.sequence, work.first_row).begin : 0;
}

/// For kernels that go through the rows alone: gives the first row of block `number`, and its sequence, which has no
/// rows if the block is spare. Without a queue, all sequences are like `even`.
template <bool kRagged>
WL_DEVICE int find_rows(const WorkQueue* queue, const Sequence& even, int number, int block_rows, Sequence& sequence) {
  if constexpr (kRagged) {
    sequence =
        number < queue->blocks ? reinterpret_cast<const Sequence*>(queue + 1)[number] : Sequence{.first_block = number};
    return (number - sequence.first_block) * block_rows;
  }
  const int blocks = divide_up(even.rows, block_rows);
  sequence = even;
  sequence.batch = number / blocks;
  return number % blocks * block_rows;
}

/// The rows around packed sequences count as entry 0.
WL_DEVICE float head_scale(const Strided& scales, const Sequence& sequence, int head) {
  return scales.data == nullptr ? 1 : __ldg(address_of<float>(scales, sequence.batch, head, 0));
}

/// How many of V's channels the slice from `first_channel` has, or more.
template <class Config>
WL_DEVICE int slice_width(int first_channel) {
  return Config::kValueChannels % Config::kSliceChannels == 0 ? Config::kSliceChannels
                                                              : Config::kValueChannels - first_channel;
}

/// Numbers the tiles. Within a section of heads whose keys and values fit L2 together, the last rows come first: under
/// a causal mask they are the longest, which leaves the short ones to even out the end. Transposed, the first rows are.
template <class Config, int kFewestBlocks = 1>
class TileOrder {
 public:
  WL_DEVICE TileOrder(const ForwardArguments& args, int tile_rows) : args_(args), tile_rows_(tile_rows) {}

  WL_DEVICE u32 count() const {
    return (Config::kRagged ? args_.queue->blocks : args_.batch * divide_up(args_.queries, tile_rows_)) * passes();
  }

  WL_DEVICE Work operator[](u32 tile) const {
    Work work;
    // Equal sequences are treated as one with all their heads, so that a section can span several.
    u32 columns = passes();
    if constexpr (Config::kRagged) {
      work.sequence = reinterpret_cast<const Sequence*>(args_.queue + 1)[tile / passes()];
      tile -= work.sequence.first_block * passes();
    } else {
      work.sequence = {.rows = args_.queries, .queries = args_.queries, .keys = args_.keys};
      columns *= args_.batch;
    }
    const u32 blocks = divide_up(work.sequence.rows, tile_rows_);
    const u32 group = args_.key_group * kSlices;
    const u32 width =
        min(max(args_.section_keys / static_cast<u32>(work.sequence.keys + 1), 1U), columns / group) * group;
    // Sections are counted from the end, so that the last one is full.
    const u32 from_end = columns * blocks - 1 - tile;
    const u32 skipped = from_end / (width * blocks) * width, section_width = min(width, columns - skipped);
    const u32 within = from_end - skipped * blocks;
    const u32 column = columns - 1 - skipped - within % section_width;
    if constexpr (!Config::kRagged) work.sequence.batch = static_cast<int>(column / passes());
    work.head = static_cast<int>(column % passes() / kSlices);
    work.first_channel = static_cast<int>(column % kSlices) * Config::kSliceChannels;
    const u32 rank = within / section_width;
    work.first_row = static_cast<int>(Config::kTransposed ? blocks - 1 - rank : rank) * tile_rows_;

    const int last_row = min(work.first_row + tile_rows_, work.sequence.queries) - 1;
    const int begin = visible_keys(args_, work.sequence, work.first_row).begin,
              end = visible_keys(args_, work.sequence, last_row).end;
    const bool blind = last_row < work.first_row || end <= begin;
    work.last_key_block = blind ? 0 : (end - 1) / Config::kBlockKeys;
    work.key_blocks = blind ? kFewestBlocks : work.last_key_block + 1 - begin / Config::kBlockKeys;
    return work;
  }

 private:
  static constexpr u32 kSlices = Config::kSlices;
  /// How many tiles each block of rows has.
  WL_DEVICE u32 passes() const { return args_.heads * kSlices; }

  const ForwardArguments& args_;
  int tile_rows_;
};

}  // namespace warploom::device

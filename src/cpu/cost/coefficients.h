// The numbers of the cost model. `make fit-costs` fits them to the timings in bench/costs.
//
// Each counts cycles of one core, in which it can start two vector multiply-adds, unless it is
// marked as a factor. A line is 64 bytes. A reach is the factor on a cache's size at which half
// of a working set counts as lying past that cache, and "distant" is past the shared cache.
#pragma once

namespace tailfuse::cpu {

struct Coefficients {
  struct {
    double line = 16;            // For a line from main memory.
    double vector = 0.5;         // For each vector, in a pass over cells.
    double past_l1 = 3.1;        // More for each cell of a pass,
    double past_half_l2 = 1.5;   // more again,
    double past_l2 = 2;          // and more again.
    double l2_reach = 1.5;       // Factor, for that.
    double wide_past_l1 = 0.9;   // For a tail on a core with wide units, in place of `past_l1`.
    double moved = 11;           // For a cell between a tensor and a tile.
    double moved_distant = 2.4;  // More for it.
    double transposed = 15;      // More for a cell stored across rows, between L2 and streaming.
    double crossing = 6;         // For a line from another core's cache.
    double shared_reach = 0.85;  // Factor, for that.
    double run = 38;             // For a distant run of floats, until the prefetcher catches on.
    double any_run = 0.55;       // Factor: the part of that which every run pays besides.
    double weight_reach = 2;     // Factor: of the shared cache, for a convolution's weights.
  } memory;
  struct {
    double start = 10000;       // For one more stage.
    double team = 8000;         // To start the threads, and to wait for them.
    double even_wait = 0.05;    // Factor: the part of a task spent waiting, with one each,
    double uneven_wait = 0.16;  // and otherwise.
    double step = 1000;         // To dispatch one step for one tile.
    double instruction = 0.56;  // For each that the op table counts, on one vector.
    double intake = 1.5;        // At least, for an op of an intake on one cell.
    double merged = 20;         // For each float of a partial result.
    double one_pass = 0.15;  // Factor: the part of its tiles that a single pass keeps in the cache.
    double deferred = 0.25;  // Factor: the passes over memory of a step left to a later stage.
    double transposing = 0.6;   // Factor: the worth of a lane axis that is not contiguous,
    double across_lanes = 0.8;  // and of one that is reduced.
    double budget = 1500;       // For each node that a call follows errors through, on one core.
    double saved = 0.01;        // By a fast method, for each FLOP of the direct one.
  } stage;
  struct {
    double past_l2 = 5;            // Saved, for each line that a relay keeps in L2,
    double distant = 7;            // and more for it.
    double l2_reach = 0.8;         // Factor: for the trays and the weights.
    double starts = 1.5;           // Factor: how often each thread starts anew.
    double wait = 0.3;             // Factor: the part of a turn spent waiting.
    double least_positions = 100;  // Factor: those of a tile.
  } relay;
  struct {
    double slowdown = 1.15;       // Factor: of the micro-kernel against the peak.
    double narrow_panel = 0.063;  // Factor: more, for each empty slab beside a full one.
    double extra_rows = 0.4;      // Factor: the rows' time that a term costs besides,
    double least_rows = 1.9;      // and at least.
    double call = 42;             // Of the micro-kernel.
    double finish = 0.47;         // For each vector that it stores.
    double tile = 880;            // For each tile.
    double pack = 8.2;            // For each vector of weights.
    double pack_distant = 14;     // More for each line of them,
    double write_distant = 12;    // and more again if they are packed ahead.
    double read = 0.29;           // For each line of packed weights.
    double read_past_l2 = 1.8;    // More for it,
    double read_distant = 8.8;    // and more again.
    double in_place = 0.5;        // Factor: reading the input in place, against packing it.
    double reread = 0.54;         // For each panel and each line of packed input past L2.
    double l2_reach = 0.932;      // Factor, for that.
  } direct;
  struct {
    double load = 0.9;        // For each vector of terms,
    double multiply = 0.3;    // and more for each output channel.
    double position = 2;      // For each position,
    double across_lanes = 3;  // and more for each output channel.
    double phase = 100;       // For each phase of a tile.
  } dots;
  struct {
    double line = 6;        // For each line of weights,
    double multiply = 0.8;  // and meanwhile for each of its vectors and each row.
    double piece = 20;      // For each row of transposed weights that a tile starts on.
  } unpacked;
  struct {
    double step = 0.58;     // For each half cell of sums and two terms,
    double finish = 0.9;    // and for the sums themselves.
    double extra_rows = 1;  // Factor: the rows' time that a term costs besides,
    double least_rows = 3;  // and at least.
    double call = 25;       // Of the micro-kernel, for each half cell.
  } halves;
  struct {
    double term = 0.8;       // For each vector.
    double extra_terms = 2;  // Factor: the terms' time that a sum costs besides.
    double spread = 8;       // For each cell of input whose channels are repeated or reordered.
    double tile = 1500;      // For each tile.
  } lanewise;
  struct {
    double term = 0.55;     // For each multiply-add.
    double run = 6;         // For each run of each vector of a strip,
    double finish = 20;     // and for the vector itself.
    double strip = 25;      // For each strip.
    double line = 60;       // For each line.
    double tile = 700;      // For each tile.
    double in_place = 0.5;  // Factor: reading the input in place, against packing it.
  } sliding;
  struct {
    double term = 0.63;           // For each multiply-add,
    double shared_term = 0.56;    // or this where eight channels share each load,
    double load = 0.9;            // and at least, for each vector of input that one takes.
    double split_load = 1.3;      // The same, where each such load crosses lines.
    double past_l2 = 0.3;         // Factor: the part more where the packed input is far.
    double split_loads = 1.1;     // Factor: on the sliding micro-kernel, whose loads cross lines.
    double least_vectors = 3;     // Factor: the vectors' time that a term costs at least.
    double finish = 2;            // For each vector that the micro-kernel stores,
    double call = 60;             // and for each call of it.
    double row = 6;               // For each row that is packed.
    double reading = 0.4;         // Factor: reading rows, against a load that may transpose.
    double single = 1.2;          // For each float that moves on its own.
    double interleaved = 0.25;    // For each that joins those of other phases,
    double interleaved_row = 25;  // and for each row of them.
    double ragged_row = 40;       // To store a row that is no whole number of cells.
    double phase = 500;           // For each phase of a tile.
    double tile = 900;            // For each tile.
    double weight = 1.2;          // To pack one.
  } planar;
  struct {
    double slowdown = 1.12;            // Factor: of the micro-kernel against its limits.
    double load = 0.51;                // For each of its loads.
    double latency = 3.6;              // At least, for a term of a chunk of rows.
    double least_run = 6.5;            // Factor: the terms' time that a run of them costs at least.
    double chunk = 4.2;                // For each chunk of rows of each point,
    double run = 5.7;                  // and more for each run of terms.
    double weight_past_l1 = 0.21;      // For each line of weights,
    double weight_past_l2 = 0.55;      // more for it,
    double weight_distant = 2.4;       // and more again.
    double weight_l2_reach = 0.4;      // Factor, for the second,
    double weight_shared_reach = 1.3;  // and for the third.
    double input_past_l1 = 0.55;       // For each cell of transformed input,
    double input_past_l2 = 0.52;       // and more for it.
    double input_l2_reach = 0.9;       // Factor, for that.
    double output = 0.959;             // For each vector that an output transform moves.
    double output_past_l1 = 0.33;      // More for each cell,
    double output_past_l2 = 1.8;       // and more again.
    double output_l1_reach = 1.7;      // Factor, for the first,
    double output_l2_reach = 1.3;      // and for the second.
    double scatter = 74;               // For each call that writes a phase into the tile.
    double product = 22;               // For each point's product.
    double output_passes = 0.14;       // Factor: passes over the tile, for writing it.
    double input = 860;                // To transform a tile's input,
    double input_slab = 1100;          // and more for each slab of it.
    double pack_passes = 1.4;          // Factor: passes over the input, for packing it,
    double transform_passes = 0.64;    // and over what its transforms move.
    double group = 2200;               // For each group in a tile.
    double call = 21000;               // For each call.
    double transform = 3;              // For each vector of transformed weights.
    double transform_past_l2 = 1.5;    // More for each line of them,
    double transform_distant = 13;     // more again,
    double shared_weight = 25;         // and more where other threads read it.
    double transform_tap = 10;         // For each line of the original weights,
    double gain_tap = 10;              // and to find its gains.
    double rough_weight = 4;           // For each line of weights, before there are tiles.
  } patches;
  struct {
    double slowdown = 1.15;      // Factor: of the micro-kernel against the peak,
    double x_past_l2 = 0.3;      // and more where the packed input is far.
    double l2_reach = 0.69;      // Factor, for that.
    double lone_vector = 0.5;    // Factor: the vectors' time that a panel of one costs besides.
    double extra_columns = 3;    // Factor: the columns' time that a product costs besides.
    double call = 12;            // Of the micro-kernel, for each column.
    double weight = 3.7;         // For each line of weights read,
    double weight_distant = 10;  // and more for it.
    double unhidden = 0.3;       // Factor: the part of both that holds paired products up.
    double x_streamed = 3;       // For each line of x past L2, and each stripe of those.
    double w_line = 2;           // For each line of a sum of weights,
    double w_term = 1.5;         // and more for each term.
    double w_widened = 1.5;      // For each line made from weights of 16 bits.
    double split_loads = 3;      // Factor: on the terms, where loads cross lines.
    double dot_line = 2;         // For each line of input under dot products.
    double x_line = 10;          // Otherwise, for each line of a sum of inputs,
    double x_term = 8;           // more for each term,
    double x_vector = 4;         // and more for each vector.
    double y_line = 16;          // For each line of a product,
    double y_term = 5;           // more for each part of the result that it goes to,
    double y_term_past_l2 = 4;   // more again,
    double y_vector = 8;         // and more for each vector.
    double plain = 2000;         // For each block that is not screened,
    double screened = 23000;     // for one that is,
    double screened_line = 10;   // and more for each line of its input.
  } blocks;
  struct {
    double product = 0.92;       // Factor: of the micro-kernel against the peak,
    double wide_product = 0.72;  // or where a vector is a cell,
    double past_l2 = 0.2;        // and the part more where the packed rows are far.
    double rows_reach = 0.8;     // Factor, for that.
    double held_reach = 0.5;     // Factor: of L2, for the rows of several passes.
    double least_rows = 4;       // Factor: the rows' time that a chunk costs at least.
    double panel = 250;          // For each panel of each pass,
    double chunk = 15;           // more for each chunk of rows,
    double finish = 12;          // more for each row,
    double finish_past_l2 = 3;   // and more again.
    double tile = 1700;          // For each tile.
    double row = 28;             // To pack a row for a pass,
    double scale = 2;            // more for each vector of it,
    double gather = 5;           // and more again unless it lies in one piece.
    double run = 8;              // For each piece that it has then.
    double piece_distant = 45;   // For each line of a convolution's distant row, in passes.
    double in_place = 0.5;       // Factor: reading the input in place, against packing it.
    double transposed = 5;       // For each line of an input whose channels lie apart.
    double copy_past_l2 = 4;  // For each line of a copy of the input, if that and the rows are far.
    double l2_reach = 0.6;    // Factor, for that.
    double pack = 7;          // For each vector of weights.
    double widen = 2;         // More for one of 16 bits.
    double pack_distant = 10;  // More for each line of them,
    double write = 10;  // For each line that is packed ahead, when no products hide its reading,
    double write_distant = 16;  // and more for it.
    double read_past_l2 = 1.5;  // For each line of packed weights,
    double read_distant = 4;    // and more for it.
    double call = 18000;        // For each call.
  } pairs;
  struct {
    double slowdown = 1.03;  // Factor: of their micro-kernel against that of the other pairs.
    double call = 30;        // For each call of it,
    double chunk = 15;       // more for each chunk of rows,
    double finish = 1.2;     // and more for each vector of sums.
    double rows = 120;       // To equalise a vector's worth of rows,
    double scale = 3;        // and more for each vector of their terms.
    double column = 4;       // To equalise each vector of columns.
  } inner_pairs;
  struct {
    double dot_on_intel = 2;     // Factor: a dot product against a multiply-add. AMD's are alike.
    double slowdown = 1.05;      // Factor: of the micro-kernel for rows against the peak.
    double lone_vector = 0.2;    // Factor: the vectors' time that a panel of one costs besides.
    double l2_reach = 0.5;       // Factor: of L2, for the input of a pass.
    double weight = 3;           // For each line of weights read,
    double weight_distant = 10;  // more for it,
    double copied = 3;           // and more again if it is copied first.
    double call = 8;             // Of the micro-kernel, for each channel.
    double cell = 5;             // For each cell of sums, in each pass.
    double input_line = 32;      // To pack one.
    double tile = 1500;          // For each tile.
  } couples;
};

inline constexpr Coefficients kCoefficients{};

}  // namespace tailfuse::cpu

// A weight-stationary systolic array with requantization: hwsim's int8 preset.
//
// It computes `groups` products of (rows x k_tiles*ROWS) by (k_tiles*ROWS x n_tiles*COLS). Operands are in memories
// outside, which answer within the cycle; an address counts rows of a tensor in an export of tiles. Each column runs a
// cycle behind the one on its left, so it has addresses of its own. Lane 0 of each bus is in its lowest bits.
module accelerator #(
    parameter            ROWS          = 16,
    parameter            COLS          = 16,
    parameter            INPUT_BITS    = 8,
    parameter            INPUT_SIGNED  = 1,
    parameter            WEIGHT_BITS   = 8,
    parameter            WEIGHT_SIGNED = 1,
    parameter            ACC_BITS      = 32,
    parameter            SATURATE      = 1,               // 0 wraps
    parameter            OUTPUT_BITS   = 8,
    parameter [8*12-1:0] ROUNDING      = "nearest_even",
    parameter            ROW_BITS      = 8,               // the accumulator memory holds 2^ROW_BITS rows
    parameter            OVERLAPPED    = 0,               // 1 loads the next weights while the present ones work
    parameter            BURST         = 1
) (
    input  wire clk,
    input  wire reset,
    input  wire start,
    output wire busy,

    // The job, which must hold still from `start` to the last result.
    input wire [         31:0] groups,
    input wire [         31:0] n_tiles,
    input wire [         31:0] k_tiles,
    input wire [         31:0] rows,
    input wire                 bias_by_row,
    input wire [OUTPUT_BITS:0] zero_point,
    input wire [OUTPUT_BITS:0] low,
    input wire [OUTPUT_BITS:0] high,

    output wire [                31:0] input_address,
    input  wire [ ROWS*INPUT_BITS-1:0] inputs,
    output wire [                31:0] weight_address,
    input  wire [COLS*WEIGHT_BITS-1:0] weights,
    output wire [         COLS*32-1:0] bias_addresses,
    input  wire [         COLS*64-1:0] biases,
    output wire [         COLS*32-1:0] scale_addresses,
    input  wire [         COLS*32-1:0] multipliers,
    input  wire [          COLS*8-1:0] shifts,

    output wire [            COLS-1:0] result_valid,
    output wire [         COLS*32-1:0] result_addresses,
    output wire [   COLS*ACC_BITS-1:0] accumulators,
    output wire [COLS*OUTPUT_BITS-1:0] outputs
);
  wire load, feed, first_k, last_k;
  wire [31:0] row, tile, result_address;
  controller #(ROWS, COLS, OVERLAPPED, BURST) controller (
      .clk(clk),
      .reset(reset),
      .start(start),
      .groups(groups),
      .n_tiles(n_tiles),
      .k_tiles(k_tiles),
      .rows(rows),
      .busy(busy),
      .load(load),
      .weight_address(weight_address),
      .feed(feed),
      .input_address(input_address),
      .first_k(first_k),
      .last_k(last_k),
      .row(row),
      .tile(tile),
      .result_address(result_address)
  );

  wire [COLS*ACC_BITS-1:0] sums_in, sums_out;
  pe_array #(ROWS, COLS, INPUT_BITS, INPUT_SIGNED, WEIGHT_BITS, WEIGHT_SIGNED, ACC_BITS, SATURATE, OVERLAPPED) array (
      .clk(clk),
      .reset(reset),
      .load(load),
      .weights(weights),
      .inputs(feed ? inputs : {ROWS * INPUT_BITS{1'b0}}),
      .sums_in(sums_in),
      .sums_out(sums_out)
  );

  // A tag travels with each row of inputs: tag[c] is at the top of column c, and tag[c + ROWS] below its last PE.
  localparam TAG_BITS = 3 + ROW_BITS + 2 * 32;
  wire [TAG_BITS-1:0] tag[0:ROWS+COLS-1];
  assign tag[0] = feed ? {1'b1, first_k, last_k, row[ROW_BITS-1:0], tile, result_address} : 0;

  genvar i, c;
  generate
    for (i = 1; i < ROWS + COLS; i = i + 1) begin : tags
      delay #(TAG_BITS, 1) step (.clk(clk), .reset(reset), .now(tag[i-1]), .later(tag[i]));
    end

    for (c = 0; c < COLS; c = c + 1) begin : column
      wire in_valid, in_first, in_last, out_valid, out_first, out_last;
      wire [ROW_BITS-1:0] in_row, out_row;
      wire [31:0] in_tile, in_address, out_tile, out_address;
      assign {in_valid, in_first, in_last, in_row, in_tile, in_address} = tag[c];
      assign {out_valid, out_first, out_last, out_row, out_tile, out_address} = tag[c+ROWS];

      // Sums wait here between k tiles.
      reg [ACC_BITS-1:0] memory[0:2**ROW_BITS-1];
      wire [ACC_BITS-1:0] sum = sums_out[c*ACC_BITS+:ACC_BITS];
      always @(posedge clk) if (out_valid) memory[out_row] <= sum;
      // After an overlapped pass of just ROWS cycles, a sum is needed again before the memory has it.
      wire [ACC_BITS-1:0] earlier = out_valid && out_row == in_row ? sum : memory[in_row];

      wire [ACC_BITS-1:0] bias;
      assign bias_addresses[c*32+:32] = !in_first ? 0 : bias_by_row ? in_address : in_tile;
      fit #(64, ACC_BITS, SATURATE) fit_bias (.wide(biases[c*64+:64]), .fitted(bias));
      assign sums_in[c*ACC_BITS+:ACC_BITS] = !in_valid ? 0 : in_first ? bias : earlier;

      // Unfinished sums are kept from the requantizer, so that its wide multiplier rests.
      wire [ACC_BITS-1:0] total = out_last ? sum : 0;
      assign result_valid[c] = out_last;
      assign result_addresses[c*32+:32] = out_last ? out_address : 0;
      assign scale_addresses[c*32+:32] = out_last ? out_tile : 0;
      assign accumulators[c*ACC_BITS+:ACC_BITS] = total;
      requantizer #(ACC_BITS, OUTPUT_BITS, ROUNDING) requantizer (
          .x(total),
          .multiplier(multipliers[c*32+:32]),
          .shift(shifts[c*8+:8]),
          .zero_point(zero_point),
          .low(low),
          .high(high),
          .y(outputs[c*OUTPUT_BITS+:OUTPUT_BITS])
      );
    end
  endgenerate
endmodule

// ROWS x COLS PEs. Lane 0 of each bus is in its lowest bits.
// A row of inputs enters whole and is skewed here. The sum for column c must enter c cycles after it, and leaves ROWS
// cycles after that.
//
// Weights shift down the columns while `load` is high, the bottom row's first. With OVERLAPPED, they come top row
// first, from a pulse on `load`. That pulse crosses the array as the inputs do. Each PE takes its next weight from its
// column's bus as the pulse passes, and swaps it in ROWS cycles later, just ahead of the first input that needs it.
module pe_array #(
    parameter ROWS          = 16,
    parameter COLS          = 16,
    parameter INPUT_BITS    = 8,
    parameter INPUT_SIGNED  = 1,
    parameter WEIGHT_BITS   = 8,
    parameter WEIGHT_SIGNED = 1,
    parameter ACC_BITS      = 32,
    parameter SATURATE      = 1,
    parameter OVERLAPPED    = 0
) (
    input  wire                        clk,
    input  wire                        reset,
    input  wire                        load,
    input  wire [COLS*WEIGHT_BITS-1:0] weights,
    input  wire [ ROWS*INPUT_BITS-1:0] inputs,
    input  wire [   COLS*ACC_BITS-1:0] sums_in,
    output wire [   COLS*ACC_BITS-1:0] sums_out
);
  // What enters PE (r, c) from the left and from above.
  wire [ INPUT_BITS-1:0] a     [0:ROWS-1][  0:COLS];
  wire [WEIGHT_BITS-1:0] weight[  0:ROWS][0:COLS-1];
  wire [   ACC_BITS-1:0] sum   [  0:ROWS][0:COLS-1]  /* verilator split_var */;

  // `load` as it was 0, 1, 2... cycles ago.
  wire pulse[0:2*ROWS+COLS-2];
  assign pulse[0] = load;

  genvar i, r, c;
  generate
    for (i = 1; i < 2 * ROWS + COLS - 1; i = i + 1) begin : pulses
      delay #(1, OVERLAPPED) step (.clk(clk), .reset(reset), .now(pulse[i-1]), .later(pulse[i]));
    end

    for (c = 0; c < COLS; c = c + 1) begin : edges
      wire [WEIGHT_BITS-1:0] next = weights[c*WEIGHT_BITS+:WEIGHT_BITS];
      delay #(WEIGHT_BITS, OVERLAPPED * c) skew (.clk(clk), .reset(1'b0), .now(next), .later(weight[0][c]));
      assign sum[0][c] = sums_in[c*ACC_BITS+:ACC_BITS];
      assign sums_out[c*ACC_BITS+:ACC_BITS] = sum[ROWS][c];
    end

    for (r = 0; r < ROWS; r = r + 1) begin : row
      delay #(INPUT_BITS, r) skew (.clk(clk), .reset(1'b0), .now(inputs[r*INPUT_BITS+:INPUT_BITS]), .later(a[r][0]));

      for (c = 0; c < COLS; c = c + 1) begin : col
        pe #(INPUT_BITS, INPUT_SIGNED, WEIGHT_BITS, WEIGHT_SIGNED, ACC_BITS, SATURATE, OVERLAPPED) pe (
            .clk(clk),
            .load(pulse[r+c]),
            .swap(pulse[ROWS+r+c]),
            .weight_in(weight[OVERLAPPED != 0 ? 0 : r][c]),
            .weight(weight[r+1][c]),
            .a_in(a[r][c]),
            .a_out(a[r][c+1]),
            .sum_in(sum[r][c]),
            .sum(sum[r+1][c])
        );
      end
    end
  endgenerate
endmodule

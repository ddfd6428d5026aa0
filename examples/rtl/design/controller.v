// Steps through the passes, with no gap: for each group, each n tile, and innermost each k tile.
// A pass loads weights for ROWS cycles, feeds `rows` rows of inputs, and waits until the last has met the last PE.
// With OVERLAPPED, a pass lasts only as long as its load or its feed, and the feed runs ROWS + 1 cycles behind.
module controller #(
    parameter ROWS       = 16,
    parameter COLS       = 16,
    parameter OVERLAPPED = 0,
    parameter BURST      = 1    // with OVERLAPPED, a feed is padded to a multiple of this
) (
    input  wire        clk,
    input  wire        reset,
    input  wire        start,
    input  wire [31:0] groups,
    input  wire [31:0] n_tiles,
    input  wire [31:0] k_tiles,
    input  wire [31:0] rows,
    output wire        busy,
    output wire        load,
    output wire [31:0] weight_address,
    output wire        feed,
    output wire [31:0] input_address,
    // About the row that is being fed:
    output wire        first_k,
    output wire        last_k,
    output wire [31:0] row,
    output wire [31:0] tile,            // counts n tiles through all groups
    output wire [31:0] result_address
);
  reg running;
  reg [31:0] cycle, k_tile, n_tile, group, tile_count;
  reg [31:0] weight_base, input_base, input_count, result_base;

  wire [31:0] padded_rows = (rows + BURST - 1) / BURST * BURST;
  wire [31:0] overlapped_cycles = padded_rows > ROWS ? padded_rows : ROWS;
  wire last_cycle = cycle == (OVERLAPPED != 0 ? overlapped_cycles - 1 : 2 * ROWS + COLS + rows - 3);
  wire last_k_tile = k_tile == k_tiles - 1;
  wire last_n = n_tile == n_tiles - 1;
  wire last_group = group == groups - 1;

  assign load = running && cycle < (OVERLAPPED != 0 ? 1 : ROWS);
  assign weight_address = weight_base + (OVERLAPPED != 0 ? cycle : ROWS - 1 - cycle);

  // During a load this wraps to a large number.
  wire [31:0] next_row = OVERLAPPED != 0 ? cycle : cycle - ROWS;
  wire issue = running && next_row < rows;
  delay #(3 + 4 * 32, OVERLAPPED * (ROWS + 1)) behind_the_load (
      .clk(clk),
      .reset(reset),
      .now({issue, k_tile == 0, last_k_tile, input_count, next_row, tile_count, result_base + next_row}),
      .later({feed, first_k, last_k, input_address, row, tile, result_address})
  );

  // The cycles that the last overlapped pass still needs to leave the array.
  reg [31:0] draining;
  always @(posedge clk)
    if (reset) draining <= 0;
    else if (running) draining <= OVERLAPPED * (2 * ROWS + COLS);
    else if (draining != 0) draining <= draining - 1;
  assign busy = running || draining != 0;

  // The last row may still be issued in a pass's last cycle.
  wire [31:0] next_input = issue ? input_count + 1 : input_count;

  always @(posedge clk) begin
    if (reset || !running) begin
      running <= start && !reset && !busy;
      {cycle, k_tile, n_tile, group, tile_count} <= 0;
      {weight_base, input_base, input_count, result_base} <= 0;
    end else begin
      cycle <= last_cycle ? 0 : cycle + 1;
      input_count <= next_input;
      if (last_cycle) begin
        weight_base <= weight_base + ROWS;
        k_tile <= last_k_tile ? 0 : k_tile + 1;
      end
      if (last_cycle && last_k_tile) begin
        tile_count <= tile_count + 1;
        result_base <= result_base + rows;
        n_tile <= last_n ? 0 : n_tile + 1;
        if (last_n) begin
          group <= group + 1;
          input_base <= next_input;
          running <= !last_group;
        end else begin
          input_count <= input_base;  // Every n tile of a group reads the same inputs.
        end
      end
    end
  end
endmodule

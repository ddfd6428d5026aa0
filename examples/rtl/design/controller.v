// Steps through the passes, with no gap: for each group, each n tile, and innermost each k tile.
// A pass loads weights for ROWS cycles, feeds `rows` rows of inputs, and waits until the last has met the last PE.
module controller #(
    parameter ROWS = 16,
    parameter COLS = 16
) (
    input  wire        clk,
    input  wire        reset,
    input  wire        start,
    input  wire [31:0] groups,
    input  wire [31:0] n_tiles,
    input  wire [31:0] k_tiles,
    input  wire [31:0] rows,
    output reg         busy,
    output wire        load,
    output wire [31:0] weight_address,
    output wire        feed,
    output reg  [31:0] input_address,
    // About the row that is being fed:
    output wire        first_k,
    output wire        last_k,
    output wire [31:0] row,
    output reg  [31:0] tile,            // counts n tiles through all groups
    output wire [31:0] result_address
);
  reg [31:0] cycle, k_tile, n_tile, group;
  reg [31:0] weight_base, input_base, result_base;

  wire last_cycle = cycle == 2 * ROWS + COLS + rows - 3;
  wire last_n = n_tile == n_tiles - 1;
  wire last_group = group == groups - 1;

  assign load = busy && cycle < ROWS;
  assign weight_address = weight_base + ROWS - 1 - cycle;
  assign row = cycle - ROWS;
  assign feed = busy && !load && row < rows;
  assign first_k = k_tile == 0;
  assign last_k = k_tile == k_tiles - 1;
  assign result_address = result_base + row;

  // On an array of one PE, the last row is still being fed in a pass's last cycle.
  wire [31:0] next_input = feed ? input_address + 1 : input_address;

  always @(posedge clk) begin
    if (reset || !busy) begin
      busy <= start && !reset;
      {cycle, k_tile, n_tile, group, tile} <= 0;
      {weight_base, input_base, input_address, result_base} <= 0;
    end else begin
      cycle <= last_cycle ? 0 : cycle + 1;
      input_address <= next_input;
      if (last_cycle) begin
        weight_base <= weight_base + ROWS;
        k_tile <= last_k ? 0 : k_tile + 1;
      end
      if (last_cycle && last_k) begin
        tile <= tile + 1;
        result_base <= result_base + rows;
        n_tile <= last_n ? 0 : n_tile + 1;
        if (last_n) begin
          group <= group + 1;
          input_base <= next_input;
          busy <= !last_group;
        end else begin
          input_address <= input_base;  // Every n tile of a group reads the same inputs.
        end
      end
    end
  end
endmodule

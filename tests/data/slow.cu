// clang-format off
/* warpsmith
format = 1
kernel = "slow"
about = "keeps any compiler busy for minutes"

[parameters]
STEPS = { type = "int", default = 400 }

[arguments]
x = "View<fp32>"
*/
#include "include/types.cuh"

extern "C" __global__ void slow({{arguments}}) {
  float a = x(0), b = x(1);
  {{#each (range STEPS)}}{{#each (range 100)}}if (a > x({{this}})) x(a) = b = b / a; else a += x(b);
  {{/each}}{{/each}}
}
// clang-format on

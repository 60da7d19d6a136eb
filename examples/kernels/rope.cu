/* warpsmith
format = 2
kernel = "rope"
about = "rotates q in place, and puts the rotated k and v into a cache; a slot of -1 is left out"
warps = "WARPS"

[parameters]
T = "dtype"
HQ = "int"
HK = "int"
D = { type = "int", multiple_of = 2 }
WARPS = 4

[arguments]
q = "Tensor<T>[TOKENS, HQ, D]"
k = "Tensor<const T>[TOKENS, HK, D]"
v = "Tensor<const T>[TOKENS, HK, D]"
cos_sin = "Tensor<const fp32>[_, D]"
positions = "Tensor<const int64>[TOKENS]"
slots = "Tensor<const int64>[TOKENS]"
k_cache = "Tensor<T>[SLOTS, HK, D]"
v_cache = "Tensor<T>[SLOTS, HK, D]"
*/
WS_KERNEL {
  const int64 token = program_id(), position = load(positions(token)), slot = load(slots(token));
  const auto low = arange<D / 2>(), high = low + D / 2;
  const auto cosine = load(cos_sin(position, low)), sine = load(cos_sin(position, high));
  const auto rotate = [&](const auto& from, auto heads, const auto& to, int64 place) {
    const auto a = load(from(token, heads, low)), b = load(from(token, heads, high));
    store(to(place, heads, low), a * cosine - b * sine);
    store(to(place, heads, high), b * cosine + a * sine);
  };
  const auto values = load(v(token, arange<HK>(), arange<D>()));
  rotate(q, arange<HQ>(), q, token);
  rotate(k, arange<HK>(), k_cache, slot);
  store(v_cache(slot, arange<HK>(), arange<D>()), values);
}

export default {
  // The built app then works at any path of a host.
  base: "./",
  // diffc imports some of its code only when that is needed, which a Worker can do only if it is a module.
  worker: { format: "es" },
};

// Reads the PTX that LLVM writes. An instruction that is not known here is refused.
#pragma once

#include <algorithm>
#include <map>
#include <sstream>

#include "memory.hpp"

#define OPERATIONS(X)                                                                           \
  X(fma) X(ld) X(st) X(mov) X(cvta) X(cvt) X(add) X(sub) X(mul) X(mad) X(div) X(rem) X(neg)     \
  X(abs) X(min) X(max) X(sqrt) X(rcp) X(copysign) X(and) X(or) X(xor) X(not) X(shl) X(shr)      \
  X(shf) X(bfe) X(bfi) X(prmt) X(setp) X(selp) X(bra) X(bar) X(shfl) X(ret) X(trap)     \
  X(ex2) X(cp) X(ldmatrix) X(mma)
#define MODIFIERS(X)                                                                            \
  X(lo) X(hi) X(wide) X(rn) X(rni) X(rzi) X(rmi) X(rpi) X(eq) X(ne) X(lt) X(le) X(gt) X(ge)     \
  X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) X(NaN) X(l) X(r) X(wrap) X(bfly)      \
  X(sync) X(uni) X(to) X(nc) X(v2) X(v4) X(param) X(global) X(shared) X(local) X(volatile)     \
  X(approx) X(async) X(cg) X(commit_group) X(wait_group) X(aligned) X(m8n8) X(x4) X(trans)      \
  X(row) X(col) X(m16n8k8) X(m16n8k16) X(m16n8k32) X(ftz)

#define ENUMERATOR(name) k_##name,
#define NAME(name) #name,
enum Operation { OPERATIONS(ENUMERATOR) };
enum Modifier { MODIFIERS(ENUMERATOR) };
using Words = std::vector<std::string>;

struct Type {
  char kind = 0;  // b, u, s, f, g for bfloat16, t for TF32, or p for a predicate
  int bits = 0;
  bool is_pair = false;
};

// Every operand is a slot of the thread. Literals, parameters and addresses have slots too.
struct Instruction {
  Operation operation;
  u64 modifiers = 0;
  Type type, source, second;  // of the result, and of a conversion's or a product's operands
  int guard = -1, count = 0, slots[14] = {};
  bool negated = false, unpacks = false;
  i64 offset = 0;  // of an address; for a branch, the slot that holds its target is an operand
  i64 target_offset = 0;  // of the first of a copy's two addresses
  bool has(Modifier modifier) const { return modifiers >> modifier & 1; }
};

struct Kernel {
  std::vector<Instruction> code;
  std::map<std::string, int> slots;
  std::vector<u64> initial;
  std::vector<int> params;
  std::vector<std::unique_ptr<Piece>> shared;
  std::vector<std::pair<int, u64>> locals;  // the slot of each one's address, and its size
  Words externals;  // the names of the shared memory that a launch asks for
  unsigned most_threads = 1024, most_asked = 48 << 10;

  int slot(const std::string& name) {
    auto [entry, is_new] = slots.emplace(name, initial.size());
    if (is_new) initial.push_back(literal(name));
    return entry->second;
  }

  void define(const std::string& name, u64 value) {
    int number = slot(name);
    initial[number] = value;
  }

  static u64 literal(const std::string& text) {
    if (text.rfind("0f", 0) == 0 || text.rfind("0d", 0) == 0)
      return std::stoull(text.substr(2), nullptr, 16);
    return isdigit(text[0]) || text[0] == '-' ? std::stoull(text, nullptr, 0) : ~u64{0};
  }
};

inline Words split(std::string text, const std::string& separators) {
  for (char& c : text) c = separators.find(c) == std::string::npos ? c : ' ';
  std::istringstream stream(text);
  Words words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

class Module {
  std::map<std::string, u64> variables_;
  std::vector<std::unique_ptr<Piece>> pieces_;
  Words externals_;
  Kernel* open_ = nullptr;

 public:
  std::map<std::string, Kernel> kernels;
  int capability = 0;

  explicit Module(const std::string& text) {
    std::istringstream lines(text);
    for (std::string line, more; std::getline(lines, line);) {
      if (line.starts_with("\tmma."))  // its operands have a line each
        while (!line.ends_with(';') && std::getline(lines, more)) line += more;
      std::istringstream statements(line.substr(0, line.find("//")));
      for (std::string statement; std::getline(statements, statement, ';');) read(statement);
    }
  }

 private:
  void read(const std::string& statement) {
    Words words = split(statement, ",(){}[]=");
    if (words.empty()) return;
    const std::string& first = words[0];
    if (first == ".target") {
      capability = std::stoi(words[1].substr(3));
    } else if (first == ".visible" && words[1] == ".entry") {
      open_ = &kernels[words[2]];
      for (auto& [name, address] : variables_) open_->define(name, address);
      open_->externals = externals_;
    } else if (first == ".extern" && words[1] == ".shared") {
      externals_.push_back(words[5]);
    } else if (first == ".param") {
      open_->params.push_back(open_->slot(words.back()));
    } else if (first == ".maxntid") {
      open_->most_threads = std::stoi(words[1]);
    } else if (first == ".global" || first == ".shared" || first == ".local") {
      declare(words);
    } else if (first.back() == ':') {
      open_->define(first.substr(0, first.size() - 1), open_->code.size());
    } else if (first[0] != '.') {
      open_->code.push_back(instruction(statement, words));
    }
  }

  // As in `.shared .align 16 .b8 name[512]`, perhaps with its first values.
  void declare(const Words& words) {
    u64 width = type_named(words[3].substr(1)).bits / 8;
    u64 size = width * (words.size() > 5 ? std::stoull(words[5]) : 1);
    if (words[0] == ".local") return open_->locals.emplace_back(open_->slot(words[4]), size), void();
    auto piece = std::make_unique<Piece>(size);
    if (words[0] == ".shared") {
      open_->define(words[4], piece->address);
      return open_->shared.push_back(std::move(piece));
    }
    piece->fill(0);
    for (size_t n = 6; n < words.size(); ++n) {
      u64 value = Kernel::literal(words[n]);
      std::memcpy(memory.at(piece->address + (n - 6) * width, width), &value, width);
    }
    variables_[words[4]] = piece->address;
    pieces_.push_back(std::move(piece));
  }

  Instruction instruction(const std::string& statement, const Words& words) {
    static const Words operations{OPERATIONS(NAME)}, modifiers{MODIFIERS(NAME)};
    auto position = [&](const Words& known, const std::string& name) {
      auto found = std::find(known.begin(), known.end(), name);
      if (found == known.end()) throw Fault{CUDA_ERROR_INVALID_PTX, "unknown: " + statement};
      return found - known.begin();
    };
    Instruction result;
    auto word = words.begin();
    if ((*word)[0] == '@') {
      result.negated = (*word)[1] == '!';
      result.guard = open_->slot(word++->substr(1 + result.negated));
    }
    Words parts = split(*word, ".");
    result.operation = Operation(position(operations, parts[0]));
    std::vector<Type> types;
    for (size_t n = 1; n < parts.size(); ++n) {
      if (Type type = type_named(parts[n]); type.kind)
        types.push_back(type);
      else
        result.modifiers |= u64{1} << position(modifiers, parts[n]);
    }
    types.resize(3);
    result.type = types[0], result.source = types[1], result.second = types[2];
    size_t brace = statement.find('{', statement.find(*word));
    result.unpacks = brace < statement.find(',');
    for (++word; word != words.end(); ++word) {
      size_t plus = word->find('+');
      i64& offset = result.operation == k_cp && !result.count ? result.target_offset : result.offset;
      if (plus != std::string::npos) offset = std::stoll(word->substr(plus + 1));
      result.slots[result.count++] = open_->slot(word->substr(0, plus));
    }
    return result;
  }

  static Type type_named(const std::string& name) {
    if (name == "pred") return {'p', 1};
    if (name == "tf32") return {'t', 32};
    if (name.starts_with("bf16")) return {'g', 16, name.ends_with("x2")};
    bool is_type = std::strchr("busf", name[0]) && isdigit(name[1]);
    return is_type ? Type{name[0], std::stoi(name.substr(1)), name.ends_with("x2")} : Type{};
  }
};

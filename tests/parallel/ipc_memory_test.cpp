#include "parallel/ipc_memory.hpp"

#include <gtest/gtest.h>

#include "backend/cpu/shared_memory.hpp"

namespace tilepipe {
namespace {

class LentMemory : public testing::Test {
 protected:
  std::shared_ptr<void> lend_to(int importers) {
    const auto memory = std::make_shared<int>();
    memory_ = memory;
    return hold_exported(memory, count_.mapping, importers);
  }

  std::shared_ptr<void> open() {
    const auto close = [this](void* /*data*/) {
      free_closed_exports();  // As the exporter might, at this very moment.
      EXPECT_FALSE(is_freed());
    };
    return hold_imported({memory_.lock().get(), close},
                         cpu::open_shared_memory(*count_.name, kCloseCountBytes));
  }

  [[nodiscard]] bool is_freed() const { return memory_.expired(); }

 private:
  cpu::SharedMemory count_ = cpu::create_shared_memory(kCloseCountBytes);
  std::weak_ptr<int> memory_;
};

TEST_F(LentMemory, OutlivesItsLenderUntilTheLastBorrowerHasClosedIt) {
  auto lent = lend_to(2);
  auto first = open();
  auto second = open();
  EXPECT_EQ(first.get(), lent.get());
  for (std::shared_ptr<void>* holder : {&lent, &first, &second}) {
    free_closed_exports();
    EXPECT_FALSE(is_freed());
    holder->reset();
  }
  free_closed_exports();
  EXPECT_TRUE(is_freed());
}

TEST_F(LentMemory, GoesWithItsLenderIfThatIsTheLast) {
  auto lent = lend_to(1);
  open().reset();
  free_closed_exports();
  EXPECT_FALSE(is_freed());
  lent.reset();
  EXPECT_TRUE(is_freed());
}

}  // namespace
}  // namespace tilepipe

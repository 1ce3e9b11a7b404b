# Needs Debian's g++, omniidl, omniorb-idl, libomniorb4-dev and libcos4-dev. `make recorder` also needs libsqlite3-dev.
# Outside a checkout, `esidl` prints where ES.idl is.
ES_IDL ?= ../../idl/ES.idl
OUT ?= build
OMG_IDL ?= /usr/share/idl/omniORB
# Not the omniidl of a virtual environment: the stubs must match the installed C++ library.
OMNIIDL ?= /usr/bin/omniidl
CXXFLAGS ?= -O2 -Wall -Wextra
COMPILE = $(CXX) -std=c++17 -pthread -isystem $(OUT) -isystem /usr/include/COS $(CXXFLAGS)
LDLIBS = -lCOSDynamic4 -lCOS4 -lomniDynamic4 -lomniORB4 -lomnithread

all: $(OUT)/supplier $(OUT)/consumer $(OUT)/worker
orders: $(OUT)/order_supplier $(OUT)/order_consumer
recorder: $(OUT)/recorder

$(OUT)/recorder: LDLIBS += -lsqlite3
$(OUT)/order_supplier $(OUT)/order_consumer: $(OUT)/shopSK.o $(OUT)/shopDynSK.o

$(OUT)/%: %.cc common.h $(OUT)/ESSK.o
	$(COMPILE) -o $@ $< $(filter %.o,$^) $(LDLIBS)

$(OUT)/ESSK.o: $(ES_IDL)
	mkdir -p $(OUT)
	$(OMNIIDL) -bcxx -C$(OUT) -I$(OMG_IDL) -I$(OMG_IDL)/COS $<
	$(COMPILE) -w -c -o $@ $(OUT)/ESSK.cc

# -Wba adds the operators that put a type into an any, and take it out.
$(OUT)/shopSK.o $(OUT)/shopDynSK.o &: shop.idl
	mkdir -p $(OUT)
	$(OMNIIDL) -bcxx -Wba -C$(OUT) $<
	$(COMPILE) -w -c -o $(OUT)/shopSK.o $(OUT)/shopSK.cc
	$(COMPILE) -w -c -o $(OUT)/shopDynSK.o $(OUT)/shopDynSK.cc

.PHONY: all orders recorder

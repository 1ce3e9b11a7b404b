# Builds the benchmark's C, C++ and Java programs. The harness runs it from the project's root, and sets OUT.
OMG_IDL ?= /usr/share/idl/omniORB
# Not the omniidl of a virtual environment: the stubs must match the installed C++ library.
OMNIIDL ?= /usr/bin/omniidl
CXXFLAGS = -std=c++17 -O2 -Wall -pthread -I$(OUT) -isystem /usr/include/COS
LDLIBS = -lCOSDynamic4 -lCOS4 -lomniDynamic4 -lomniORB4 -lomnithread
OBJECTS = $(patsubst bench/generator/%.cc,$(OUT)/%.o,$(wildcard bench/generator/*.cc))
STUBS = $(OUT)/ESSK.o $(OUT)/TradeSK.o $(OUT)/TradeDynSK.o

$(OUT)/load: $(OBJECTS) $(STUBS)
	$(CXX) $(CXXFLAGS) -o $@ $^ $(LDLIBS)

$(OUT)/%.o: bench/generator/%.cc $(wildcard bench/generator/*.h) $(OUT)/ESSK.cc $(OUT)/TradeSK.cc
	$(CXX) $(CXXFLAGS) -c -o $@ $<

$(STUBS): %.o: %.cc
	$(CXX) $(CXXFLAGS) -w -c -o $@ $<

$(OUT)/ESSK.cc: idl/ES.idl
	$(OMNIIDL) -bcxx -C$(OUT) -I$(OMG_IDL) -I$(OMG_IDL)/COS $<

$(OUT)/TradeSK.cc $(OUT)/TradeDynSK.cc &: bench/generator/Trade.idl
	$(OMNIIDL) -bcxx -Wba -C$(OUT) $<

$(OUT)/disk.so: bench/disk.c
	$(CC) -O2 -Wall -shared -fPIC -o $@ $< -ldl

$(OUT)/%.class: bench/jms/%.java
	javac -cp '$(CLASSPATH)' -d $(OUT) $<
